// A model's weights, plain or quantised.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "fulmen/error.h"
#include "fulmen/tensor.h"

namespace fulmen {

enum class WeightFormat : std::uint8_t { kFp8, kInt8, kMxfp4, kNvfp4, kInt4, kInt8Groups };

/// [N, K], or [E, N, K] for E groups. An element is its value times all of its scales.
///
///   format       values            scales, fp32                     block_scales
///   plain        any float [N, K]
///   fp8          e4m3 [N, K]       [N], or [N, K / 128] rounded up
///   int8         int8 [N, K]       the same
///   mxfp4        uint8 [N, K / 2]  [N]                              uint8 [N, K / 32]: 2^(s - 127)
///   nvfp4        uint8 [N, K / 2]  [N]                              e4m3 [N, K / 16]
///   int4         uint8 [N, K / 2]  [N]                              int32 [N, K / group]
///   int8_groups  int8 [N, K]       [N]                              int32 [N, K / group]
///
/// A 4-bit value is e2m1, or 0 to 15 in int4. The even one lies in a byte's low half. With block
/// scales, K has stride 1.
///
/// The last two formats subtract a group's zero point from its values first. A group's int32 has
/// the bits of an fp32 scale, with the zero point, an int8, in the place of the lowest byte. K is a
/// multiple of 32, and a group is all of it or a power of two from 32 on.
struct Weight {
  TensorView values;
  std::optional<TensorView> scales = std::nullopt;
  std::optional<TensorView> block_scales = std::nullopt;
  /// When absent, it is the format of the table whose dtypes the tensors have.
  std::optional<WeightFormat> format = std::nullopt;
  /// For int4 and int8_groups whose columns are stored in another order than the inputs come, as
  /// GPTQ's `desc_act` needs: int32 [inputs] or [E, inputs], the column of each input. No two have
  /// the same one, and columns that none has are padding.
  std::optional<TensorView> order = std::nullopt;
  /// With scales along K: says that each 128 rows have those of their first, which the FP8 tensor
  /// cores apply faster.
  bool has_square_blocks = false;
};

/// From and to the names in the table above. Throws for any other name.
WeightFormat weight_format_named(std::string_view name);
const char* name_of(WeightFormat format);

/// Empty for a plain weight.
std::optional<WeightFormat> format_of(const Weight& weight);

/// Rounds `weight`, [N, K] in any float dtype, to the format that the tensors of `to` have. Its
/// `scales` are [N] and contiguous.
///
/// A row's scale takes its largest magnitude to the largest that the format holds, and is 1 for a
/// row of zeros and for MXFP4. In int4 and int8_groups it is 1, and the values of each group span
/// its range and 0.
void quantize(const TensorView& weight, const Weight& to, const Context& context = {});

}  // namespace fulmen

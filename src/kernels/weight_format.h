// The formats of quantised weights, as a table of traits. Checks, allocation, plans and kernels
// read a format's sizes from here, and decode its values with its element's file, such as fp4.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fulmen/dtype.h"
#include "kernels/fp4.h"
#include "kernels/integers.h"

namespace fulmen {
enum class WeightFormat : std::uint8_t;
}

namespace fulmen::kernels {

/// How a stored value decodes. kPlain is a number of the tensor's own dtype.
enum class WeightElement : std::uint8_t { kPlain, kE2m1, kInteger };

/// A weight [N, K] has values [N, K / packing], an fp32 scale for each row, and, with a group,
/// block scales [N, K / group]. Integers choose their group: the table has the usual one, and a
/// kernel's parameters the weight's own.
struct FormatTraits {
  const char* name = "plain";
  DType storage = DType::kFloat32;  ///< Of the values.
  WeightElement element = WeightElement::kPlain;
  int packing = 1;  ///< Neighbours along K that share a stored value, from its low bits up.
  int group = 0;    ///< Neighbours along K that share a block scale; 0 without block scales.
  DType scale_type = DType::kFloat32;  ///< Of the block scales. kUInt8 is e8m0.
};

constexpr FormatTraits fp4_format(const char* name, DType scale_type) {
  return {name, DType::kUInt8, WeightElement::kE2m1, 2, fp4::block_size(scale_type), scale_type};
}

constexpr FormatTraits integer_format(const char* name, DType storage, int packing) {
  return {name, storage, WeightElement::kInteger, packing, integers::kUsualGroup, DType::kInt32};
}

/// In the order of WeightFormat.
inline constexpr FormatTraits kFormats[] = {
    {"fp8", DType::kFloat8E4M3},
    {"int8", DType::kInt8},
    fp4_format("mxfp4", DType::kUInt8),
    fp4_format("nvfp4", DType::kFloat8E4M3),
    integer_format("int4", DType::kUInt8, 2),
    integer_format("int8_groups", DType::kInt8, 1),
};

constexpr const FormatTraits& traits_of(WeightFormat format) {
  return kFormats[static_cast<std::size_t>(format)];
}

}  // namespace fulmen::kernels

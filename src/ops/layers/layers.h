// The small operations of a model. Float tensors may have any float dtype and any strides.
#pragma once

#include <optional>

#include "fulmen/tensor.h"
#include "fulmen/weight.h"
#include "kernels/params/layers.h"

namespace fulmen::ops {

/// Rows of a table, [N, C], by their numbers, int32 [T].
struct Lookup {
  TensorView table;
  TensorView ids;
  /// int32 [F]: numbers that only the device knows yet. The id -1 - j stands for the j-th.
  std::optional<TensorView> forwarded = std::nullopt;
  /// For a rank's shard of a token table: the rows that others hold, which read as zeros.
  int rows_before = 0;
  int rows_after = 0;
  float scale = 1;  ///< Multiplies a token table's rows.
};

/// Writes the rows of `tokens`, plus those of `positions`, to `out`, which is [T, C].
void embedding(const Lookup& tokens, const std::optional<Lookup>& positions, const TensorView& out,
               const Context& context);

/// RMSNorm, or LayerNorm if `centered`.
struct Norm {
  /// [C], or [H, C] for each head's own. Without it rows are copied as they are.
  std::optional<TensorView> weight = std::nullopt;
  std::optional<TensorView> bias = std::nullopt;  ///< [C]
  float epsilon = 0;
  bool centered = false;
};

struct NormOptions {
  /// An RMSNorm that the addend goes through first, with one row of weights.
  Norm addend_norm = {};
  float addend_scale = 1;
  float sum_scale = 1;  ///< Multiplies x once it has an addend.
  /// Gets `out` rounded to FP8, as by `quantize`. A GPU mostly does that in the same launch.
  std::optional<Weight> fp8 = std::nullopt;
};

/// Adds `addend` to `x` in place, and writes the norm of each row to `out`. All three are [T, C] or
/// [T, H, C], and `out` may be `x`. No queued work may still be writing `norm`'s tensors.
void add_and_norm(const TensorView& x, const std::optional<TensorView>& addend, const Norm& norm,
                  const TensorView& out, const Context& context, const NormOptions& options = {});

struct ScaleOptions {
  float factor = 1;
  std::optional<float> softcap = std::nullopt;
  /// Both or neither: contiguous fp32 factors, and which one each row gets, int32 [T].
  std::optional<TensorView> row_factors = std::nullopt;
  std::optional<TensorView> row_ids = std::nullopt;
  /// A factor for each element, [T, C], or for each row, [T, 1].
  std::optional<TensorView> gates = std::nullopt;
  kernels::GateFunction gate_function = kernels::GateFunction::kIdentity;
  std::optional<TensorView> addend = std::nullopt;
};

/// Writes softcap tanh(factors x / softcap) + addend to `out`. All are [T, C], and may be one view.
void scale_rows(const TensorView& x, const TensorView& out, const ScaleOptions& options,
                const Context& context);

/// `add_and_norm` of each head of `x`, [T, H, D]; `scale_rows` by the gates, [T, H D]; and
/// `quantize` to `fp8`. All is in place, and a GPU mostly takes one launch for it. The first and
/// last are optional.
void gate_heads(const TensorView& x, const Norm& norm, const TensorView& gates,
                kernels::GateFunction function, const std::optional<Weight>& fp8,
                const Context& context);

/// Applies RoPE to `x`, [T, H, D], in place, as `append_kv` does when not `interleaved`.
/// `positions` is int32 [T].
void rotate(const TensorView& x, const TensorView& cos, const TensorView& sin,
            const TensorView& positions, const Context& context);

}  // namespace fulmen::ops

// The small operations of a model. Float tensors may have any float dtype and any strides.
#pragma once

#include <optional>

#include "fulmen/tensor.h"

namespace fulmen::ops {

/// Rows of a table, [N, C], by their numbers, int32 [T].
struct Lookup {
  TensorView table;
  TensorView ids;
  /// int32 [F]: numbers that only the device knows yet. The id -1 - j stands for the j-th.
  std::optional<TensorView> forwarded = std::nullopt;
  /// For a rank's share of a token table: the rows that others hold, which read as zeros.
  int rows_before = 0;
  int rows_after = 0;
};

/// Writes the rows of `tokens`, plus those of `positions`, to `out`, which is [T, C].
void embedding(const Lookup& tokens, const std::optional<Lookup>& positions, const TensorView& out,
               const Context& context);

/// RMSNorm, or LayerNorm if `centered`.
struct Norm {
  TensorView weight;               ///< [C]
  std::optional<TensorView> bias;  ///< [C]
  float epsilon = 0;
  bool centered = false;
};

/// Adds `addend` to `x` in place, and writes the norm of each row to `out`. All three are [T, C] or
/// [T, H, C], and `out` may be `x`. No queued work may still be writing `norm`'s tensors.
void add_and_norm(const TensorView& x, const std::optional<TensorView>& addend, const Norm& norm,
                  const TensorView& out, const Context& context);

}  // namespace fulmen::ops

// The two ends of a model: from tokens to the residual stream, and from final states to logits.
// Each rank holds a shard of the vocabulary.
#pragma once

#include <optional>

#include "layers/linear.h"
#include "layers/norm.h"

namespace fulmen::layers {

struct Embedding {
  TensorView table;  ///< This rank's rows.
  int vocabulary = 0;
  Shard shard;
  float scale = 1;
  /// Learned positions, [context, hidden], which the first rank alone adds.
  std::optional<TensorView> position_table = std::nullopt;

  Residual operator()(Pass& pass) const;
  /// Writes the batch's rows to `out`, fp32 [T, columns].
  void look_up(Pass& pass, const TensorView& out) const;
};

struct Head {
  Linear linear;  ///< This rank's rows.
  int vocabulary = 0;
  /// The logits are softcap tanh(scale x / softcap).
  float scale = 1;
  std::optional<float> softcap = std::nullopt;
  /// Only for drafting: a copy of `linear` in few bits, which picks the logits worth computing.
  std::optional<Linear> rough = std::nullopt;

  /// fp32 [R, vocabulary], for the `states` that `rows`, int32 [R], numbers in rising order.
  TensorView operator()(Pass& pass, const TensorView& states, const TensorView& rows) const;
};

}  // namespace fulmen::layers

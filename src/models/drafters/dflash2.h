// What DFlash2 adds to DFlash, whose slots otherwise guess with little regard for each other.
#pragma once

#include <string>

#include "models/drafters/parts.h"

namespace fulmen::models {

/// Puts a short convolution along the block before a sublayer, and another after it.
Sublayer convolved(const LlamaParts& parts, const std::string& name, Sublayer sublayer);

/// Keeps each slot's few likeliest tokens, and scores them by how they follow the token before.
///
/// It takes that to be the previous slot's best. So greedy drafts are DFlash2's own, and sampled
/// ones are as long as they stay on that path.
class Selector {
 public:
  explicit Selector(const LlamaParts& parts);

  /// Overwrites the `logits` of the `states` that `rows` numbers, which are all the mask tokens.
  void operator()(Pass& pass, const TensorView& states, const TensorView& rows,
                  const TensorView& logits) const;

 private:
  int candidates_;
  layers::Linear projection_;
  TensorView predecessors_, successors_;
  TensorView settings_;  ///< One kernels::SamplingRow, which lists the candidates.
};

}  // namespace fulmen::models

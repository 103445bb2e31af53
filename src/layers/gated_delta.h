// Gated DeltaNet: linear attention by the gated delta rule, after a short convolution and before a
// gated norm. In the place of a cache that grows, it keeps a state of fixed size for each sequence.
#pragma once

#include <vector>

#include "layers/linear.h"
#include "layers/norm.h"

namespace fulmen::layers {

/// With all the heads. A projection may come in several runs of rows.
struct StoredGatedDelta {
  int key_heads = 0;
  int key_dim = 0;
  int value_heads = 0;
  int value_dim = 0;
  std::vector<StoredLinear> q, k, v, out_gate;
  /// A row for each value head: the strength of its write, and its decay.
  std::vector<StoredLinear> beta, decay;
  checkpoint::Slice convolution;  ///< A row of taps for each output of q, k and v.
  checkpoint::Slice log_rate, decay_bias;
  Norm norm;  ///< Of each head's result.
  StoredLinear out;
};

/// Each rank holds some key heads, and the value heads that read them.
class GatedDelta {
 public:
  GatedDelta(Builder& builder, const StoredGatedDelta& stored);

  Partial operator()(Pass& pass, const Input& x) const;

 private:
  /// The part that has a state: the convolution and the delta rule.
  struct Recurrence {
    int key_heads = 0, key_dim = 0, value_heads = 0, value_dim = 0;
    TensorView convolution, log_rate, decay_bias;
    int state = 0;

    [[nodiscard]] int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
    /// [T, value_heads * value_dim], from what the two projections give.
    TensorView operator()(Pass& pass, const TensorView& projected, const TensorView& gates) const;
  };

  Linear in_;  ///< q, k, v and the output's gate.
  Linear beta_and_decay_;
  Recurrence recurrence_;
  Norm norm_;
  Linear out_;
};

}  // namespace fulmen::layers

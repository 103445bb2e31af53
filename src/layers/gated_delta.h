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
  int key_heads_, key_dim_, value_heads_, value_dim_;
  Linear in_;  ///< q, k, v and the output's gate.
  Linear beta_and_decay_;
  TensorView convolution_, log_rate_, decay_bias_;
  Norm norm_;
  Linear out_;
  int state_;
};

}  // namespace fulmen::layers

// The plain online softmax, whose reference is each row's maximum so far.
#pragma once

#include "kernels/cuda/paged/row_softmax.cuh"

namespace fulmen::kernels::fp32 {

/// For a warp's 16 rows. A row's bits never depend on the others.
class Softmax {
 public:
  /// Turns scores, which are -inf where hidden, into probabilities. Each row's earlier output must
  /// be multiplied by its `factor`.
  template <int kKeys>
  FULMEN_DEVICE void to_probs(cuda::Accumulator<kKeys>& scores, cuda::ScoreScale scale,
                              float (&factor)[2]) {
    float top[2];
    cuda::row_maxima(scores, reference_, top);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = scale.factor(reference_[half], top[half]);
      reference_[half] = top[half];
      sum_[half] = __fmul_rn(sum_[half], factor[half]);
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int half = cuda::fragment_half(i);
      scores[i] = scale.factor(scores[i], top[half]);
      sum_[half] = __fadd_rn(sum_[half], scores[i]);
    }
  }

  FULMEN_DEVICE cuda::RowProbs row(int half) const {
    return {reference_[half], cuda::quad_sum(sum_[half])};
  }

 private:
  float reference_[2] = {-cuda::kInfinity, -cuda::kInfinity};
  float sum_[2] = {0.0F, 0.0F};  ///< This lane's share.
};

}  // namespace fulmen::kernels::fp32

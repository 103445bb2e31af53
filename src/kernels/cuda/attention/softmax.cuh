// Online softmax over the blocks of a warp's 16 rows.
//
// Softmax needs some reference value to subtract from a row's scores, but not their exact maximum.
// So the reference is the maximum of an earlier block, and stays until it proves too low. Most
// blocks then take no maximum, no shuffle and no rescaling of the output: a score costs one
// multiply-add, one exponential and one add. The block's sum tells when a probability grew too
// large, and the block is then done again with a new reference.
#pragma once

#include "kernels/cuda/device/fragment.cuh"

namespace fulmen::kernels::cuda {

/// Folding a reference into the exponent's multiply-add rounds it once more. From this size on that
/// shows in the probabilities, so it is subtracted first instead.
inline constexpr float kHugeScore = 256.0F;

/// The one place where raw products become scores, on the slow paths of both passes. They are
/// rounded here: fused with a later subtraction, a huge maximum would not cancel itself.
template <int kColumns>
FULMEN_DEVICE void finalise_scores(Accumulator<kColumns>& scores, float scale) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) scores[i] = __fmul_rn(scores[i], scale);
}

/// Keeps every probability well inside fp16's range.
inline constexpr float kLargestSum = 16384.0F;

template <int kKeys>
FULMEN_DEVICE void row_maxima(const Accumulator<kKeys>& scores, const float (&least)[2],
                              float (&top)[2]) {
  float chains[4] = {least[0], -kInfinity, least[1], -kInfinity};
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
  top[0] = quad_max(fmaxf(chains[0], chains[1]));
  top[1] = quad_max(fmaxf(chains[2], chains[3]));
}

template <int kKeys>
FULMEN_DEVICE void exponentiate(Accumulator<kKeys>& scores, float multiplier,
                                const float (&offset)[2]) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    scores[i] = fast_exp2(fmaf(scores[i], multiplier, offset[fragment_half(i)]));
  }
}

/// Gives this lane's share of each row's sum.
template <int kKeys>
FULMEN_DEVICE void sum_rows(const Accumulator<kKeys>& powers, float (&sums)[2]) {
#pragma unroll
  for (int pair = 0; pair < powers.kSize / 2; ++pair) {
    const float both = powers[2 * pair] + powers[2 * pair + 1];
    sums[pair % 2] = pair < 2 ? both : sums[pair % 2] + both;
  }
}

/// The same, and rounds the probabilities.
template <typename T, int kKeys>
FULMEN_DEVICE void collect(const Accumulator<kKeys>& powers, Operand<T, kKeys>& probs,
                           float (&sums)[2]) {
  probs.round_from(powers);
  sum_rows(powers, sums);
}

class OnlineSoftmax {
 public:
  /// Tries to turn unscaled scores into probabilities against the present reference. Returns false,
  /// for the whole warp and with the state unchanged, when `rebase` must do it instead.
  template <typename T, int kKeys>
  FULMEN_DEVICE bool try_probs(const Accumulator<kKeys>& scores, float scale_log2,
                               Operand<T, kKeys>& probs) {
    Accumulator<kKeys> powers = scores;
    exponentiate(powers, scale_log2, offset_);
    float sums[2];
    collect(powers, probs, sums);
    if (any_lane(!(sums[0] + sums[1] <= kLargestSum))) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  /// Turns final scores (scaled, and -inf where hidden) into probabilities against a reference
  /// raised to their maximum, and rescales `output` to match.
  template <typename T, int kKeys, int kHeadDim>
  FULMEN_DEVICE void rebase(Accumulator<kKeys>& scores, Operand<T, kKeys>& probs,
                            Accumulator<kHeadDim>& output) {
    float top[2];
    row_maxima(scores, reference_, top);
    float shift[2], factor[2], offset[2];
    bool huge = false;
    bool started = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      started |= reference_[half] != -kInfinity;
      shift[half] = top[half] == -kInfinity ? 0.0F : top[half];
      factor[half] = fast_exp2((reference_[half] - shift[half]) * kLog2E);
      offset[half] = shift[half] * -kLog2E;
      huge |= fabsf(shift[half]) >= kHugeScore;
      reference_[half] = top[half];
      offset_[half] = fabsf(top[half]) < kHugeScore ? offset[half] : kInfinity;
    }
    if (any_lane(huge)) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[fragment_half(i)];
      offset[0] = offset[1] = 0.0F;
    }
    exponentiate(scores, kLog2E, offset);
    if (any_lane(started)) output.scale_rows(factor);
    float sums[2];
    collect(scores, probs, sums);
    sum_[0] = sum_[0] * factor[0] + sums[0];
    sum_[1] = sum_[1] * factor[1] + sums[1];
  }

  /// Gives what normalises each row of the output, and its LSE: 0 and -inf if it saw no key.
  FULMEN_DEVICE void finish(float (&factor)[2], float (&lse)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(sum_[half]);
      factor[half] = sum == 0.0F ? 0.0F : fast_reciprocal(sum);
      lse[half] = reference_[half] + fast_log2(sum) * kLn2;
    }
  }

  FULMEN_DEVICE float reference(int half) const { return reference_[half]; }

 private:
  float reference_[2] = {-kInfinity, -kInfinity};
  /// -reference * log2(e), or +inf, which makes try_probs fail, when that is unusable.
  float offset_[2] = {kInfinity, kInfinity};
  /// This lane's share of each row's sum of probabilities.
  float sum_[2] = {0.0F, 0.0F};
};

}  // namespace fulmen::kernels::cuda

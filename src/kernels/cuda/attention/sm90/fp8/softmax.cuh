// attention/softmax.cuh for probabilities in e4m3, which spans only 2^-9 to 448.
//
// As there, a row's reference stays until a block's sum shows that it is too low. Here it can also
// be too high: after one large score, the probabilities of all other keys would round to 0, however
// many they are. So the reference may come down again, whenever the caller has emptied the
// accumulator.
#pragma once

#include "kernels/cuda/attention/sm90/fp8/probabilities.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace fulmen::kernels::sm90::fp8 {

template <int kKeys>
class Softmax {
 public:
  /// Tries to turn unscaled scores into probabilities against the present reference. Returns false,
  /// for the whole warp and with the state unchanged, when `rebase` must do it instead.
  FULMEN_DEVICE bool try_probs(const Accumulator<kKeys>& scores, float scale_log2, bool may_fall,
                               Probs<kKeys>& probs) {
    Accumulator<kKeys> powers = scores;
    cuda::exponentiate(powers, scale_log2, offset_);
    float sums[2];
    collect(powers, probs, sums);
    const bool fit = sums[0] <= kLargestProb && sums[1] <= kLargestProb;
    const bool faint = may_fall && fminf(sums[0], sums[1]) < kFaintSum;
    if (cuda::any_lane(!fit || faint)) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  /// Turns final scores (scaled, and -inf where hidden) into probabilities against a reference
  /// moved to their maximum. Each row's earlier output must be multiplied by its `factor`.
  FULMEN_DEVICE void rebase(Accumulator<kKeys>& scores, bool may_fall, Probs<kKeys>& probs,
                            float (&factor)[2]) {
    float least[2] = {reference_[0], reference_[1]};
    if (may_fall) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        least[half] = fminf(least[half], log_sum(half, cuda::quad_sum(sum_[half])) - kDeepestFall);
      }
    }
    float top[2], shift[2], offset[2];
    cuda::row_maxima(scores, least, top);
    bool huge = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shift[half] = top[half] == -cuda::kInfinity ? 0.0F : top[half];
      factor[half] = cuda::fast_exp2((reference_[half] - shift[half]) * cuda::kLog2E);
      offset[half] = fmaf(shift[half], -cuda::kLog2E, kLog2TopProb);
      huge |= fabsf(shift[half]) >= cuda::kHugeScore;
      reference_[half] = top[half];
      offset_[half] = fabsf(top[half]) < cuda::kHugeScore ? offset[half] : cuda::kInfinity;
    }
    if (cuda::any_lane(huge)) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[cuda::fragment_half(i)];
      offset[0] = offset[1] = kLog2TopProb;
    }
    cuda::exponentiate(scores, cuda::kLog2E, offset);
    float sums[2];
    collect(scores, probs, sums);
    sum_[0] = sum_[0] * factor[0] + sums[0];
    sum_[1] = sum_[1] * factor[1] + sums[1];
  }

  /// Gives what normalises each row of the output, and its LSE: 0 and -inf if it saw no key.
  FULMEN_DEVICE void finish(float (&factor)[2], float (&lse)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = cuda::quad_sum(sum_[half]);
      factor[half] = sum == 0.0F ? 0.0F : cuda::fast_reciprocal(sum);
      lse[half] = log_sum(half, sum);
    }
  }

 private:
  static constexpr float kLargestProb = 448.0F;
  /// The reference's own probability is 8: the most at which a lane's sum of equal probabilities
  /// still fits.
  static constexpr float kLog2TopProb = 3.0F;
  static_assert(kKeys / 4 * 8 <= kLargestProb);
  /// A lane's probabilities average twice the smallest normal number.
  static constexpr float kFaintSum = kKeys / 4 / 32.0F;
  /// How far below the LSE a reference may lie. Keys that are lower still add nothing.
  static constexpr float kDeepestFall = 14.0F;

  FULMEN_DEVICE float log_sum(int half, float sum) const {
    return reference_[half] + (cuda::fast_log2(sum) - kLog2TopProb) * cuda::kLn2;
  }

  /// Rounds the probabilities, and gives this lane's share of each row's sum.
  static FULMEN_DEVICE void collect(const Accumulator<kKeys>& powers, Probs<kKeys>& probs,
                                    float (&sums)[2]) {
    round_probs(powers, probs);
    cuda::sum_rows(powers, sums);
  }

  float reference_[2] = {-cuda::kInfinity, -cuda::kInfinity};
  /// What try_probs adds to a score in base 2, or +inf, which makes it fail.
  float offset_[2] = {cuda::kInfinity, cuda::kInfinity};
  /// This lane's share of each row's sum of probabilities.
  float sum_[2] = {0.0F, 0.0F};
};

}  // namespace fulmen::kernels::sm90::fp8

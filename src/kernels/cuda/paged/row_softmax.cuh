// Online softmax in which a row's bits never depend on the other rows of its warp.
//
// As in softmax.cuh, a row keeps its reference until a block's sum shows it to be too low. Here
// only that row gets a new one, and the second try gives every other row the bits of the first. A
// block that a row doesn't see leaves it exactly as it was.
#pragma once

#include <limits>

#include "kernels/cuda/attention/softmax.cuh"

namespace fulmen::kernels::cuda {

/// What turns raw products into scores. References are raw products times `sign`.
struct ScoreScale {
  float size;  ///< Never 0, so that an infinite product can stand for a hidden key.
  float sign;

  FULMEN_DEVICE static ScoreScale of(float scale) {
    return {fmaxf(fabsf(scale), std::numeric_limits<float>::min()), scale < 0.0F ? -1.0F : 1.0F};
  }
  FULMEN_DEVICE float log2_size() const { return __fmul_rn(size, kLog2E); }
  FULMEN_DEVICE float hidden() const { return sign * -kInfinity; }

  /// What moves probabilities from one reference to a higher one.
  FULMEN_DEVICE float factor(float from, float to) const {
    return fast_exp2(__fmul_rn(from - (to == -kInfinity ? 0.0F : to), log2_size()));
  }
};

struct RowEnd {
  float factor;  ///< Normalises the output.
  float lse;
};

/// A row's probabilities over some keys. With its unnormalised output, that is a partial result.
/// Every rounding here is spelled out, because two kernels must merge these to the same bits.
struct alignas(8) RowProbs {
  float reference = -kInfinity;
  float sum = 0.0F;

  struct Blend {
    float earlier, later;

    FULMEN_DEVICE float operator()(float first, float second) const {
      return fmaf(second, later, __fmul_rn(first, earlier));
    }
  };

  /// Takes in later keys, and gives what does the same to the outputs.
  FULMEN_DEVICE Blend merge(RowProbs later, ScoreScale scale) {
    const float top = fmaxf(reference, later.reference);
    const Blend blend{scale.factor(reference, top), scale.factor(later.reference, top)};
    *this = {top, blend(sum, later.sum)};
    return blend;
  }

  FULMEN_DEVICE float normaliser(float value_scale) const {
    return sum == 0.0F ? 0.0F : __fmul_rn(fast_reciprocal(sum), value_scale);
  }

  FULMEN_DEVICE float lse(ScoreScale scale) const {
    return fmaf(fast_log2(sum), kLn2, __fmul_rn(reference, scale.size));
  }

  FULMEN_DEVICE RowEnd end(ScoreScale scale, float value_scale) const {
    return {normaliser(value_scale), lse(scale)};
  }

  /// A sink of -inf changes no bit, and one whose probability overflows gives the factor 0.
  FULMEN_DEVICE RowEnd end(ScoreScale scale, float value_scale, float sink) const {
    if (sum == 0.0F) return {0.0F, sink};
    const auto exp = [](float x) { return fast_exp2(__fmul_rn(x, kLog2E)); };
    const float total = __fadd_rn(sum, exp(sink - __fmul_rn(reference, scale.size)));
    const float keys = lse(scale);
    return {__fmul_rn(fast_reciprocal(total), value_scale),
            fmaf(fast_log2(1.0F + exp(-fabsf(keys - sink))), kLn2, fmaxf(keys, sink))};
  }
};

class RowSoftmax {
 public:
  /// Turns raw products, with scale.hidden() for hidden keys, into probabilities, and rescales
  /// `output` where a reference rises. Scores that are `rising` from block to block skip the first
  /// try.
  template <typename T, int kKeys, int kHeadDim>
  FULMEN_DEVICE void to_probs(Accumulator<kKeys>& scores, ScoreScale scale,
                              Operand<T, kKeys>& probs, Accumulator<kHeadDim>& output,
                              bool rising = false) {
    float sums[2] = {kInfinity, kInfinity};
    if (started_ && !rising) {
      Accumulator<kKeys> powers = scores;
      exponentiate(powers, scale.sign * scale.log2_size(), offset_);
      collect(powers, probs, sums);
    }
    const bool failed[2] = {!(sums[0] <= kLargestSum), !(sums[1] <= kLargestSum)};
    if (any_lane(failed[0] || failed[1])) {
      rebase(scores, scale, failed, output);
      collect(scores, probs, sums);
    }
    sum_[0] = __fadd_rn(sum_[0], sums[0]);
    sum_[1] = __fadd_rn(sum_[1], sums[1]);
  }

  FULMEN_DEVICE RowProbs row(int half) const { return {reference_[half], quad_sum(sum_[half])}; }

 private:
  /// Raises the reference of the rows that failed, and leaves powers in `scores`.
  template <int kKeys, int kHeadDim>
  FULMEN_DEVICE void rebase(Accumulator<kKeys>& scores, ScoreScale scale, const bool (&failed)[2],
                            Accumulator<kHeadDim>& output) {
    if (scale.sign < 0.0F) scores.scale_rows({-1.0F, -1.0F});
    float top[2], factor[2], shift[2], offset[2];
    row_maxima(scores, reference_, top);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned quad = __ballot_sync(kWholeWarp, failed[half]) >> lane_index() / 4 * 4 & 0xf;
      if (quad == 0) top[half] = reference_[half];
      factor[half] = scale.factor(reference_[half], top[half]);
      sum_[half] = __fmul_rn(sum_[half], factor[half]);
      reference_[half] = top[half];
      const bool usable = fabsf(top[half]) * scale.size < kHugeScore;
      offset[half] = usable ? __fmul_rn(-top[half], scale.log2_size()) : 0.0F;
      shift[half] = usable || top[half] == -kInfinity ? 0.0F : top[half];
      offset_[half] = usable ? offset[half] : kInfinity;
    }
    if (any_lane(shift[0] != 0.0F || shift[1] != 0.0F)) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] -= shift[fragment_half(i)];
    }
    exponentiate(scores, scale.log2_size(), offset);
    if (started_) output.scale_rows(factor);
    started_ = true;
  }

  float reference_[2] = {-kInfinity, -kInfinity};
  /// -reference in log2 units, or +inf, which makes a first try fail, when that is unusable.
  float offset_[2] = {kInfinity, kInfinity};
  /// This lane's share of each row's sum of probabilities.
  float sum_[2] = {0.0F, 0.0F};
  bool started_ = false;
};

}  // namespace fulmen::kernels::cuda

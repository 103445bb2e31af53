// What a variant means for the head that a warp works on, as far as that takes no bias or mask.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/cuda/attention/score_mod/dropout.cuh"
#include "kernels/cuda/attention/score_mod/head_values.cuh"
#include "kernels/cuda/attention/score_mod/mask_blocks.h"
#include "kernels/cuda/attention/score_mod/score_class.h"

namespace fulmen::kernels::cuda {

/// The warp's first query and key, counted from the sequence's start. With dropout, a bias or a
/// mask, both are multiples of 16.
struct ScorePlace {
  int query = 0;
  int key = 0;
  /// From the step's list. kBlocks is right for any step of a call that has a mask.
  StepMask mask = StepMask::kNone;
};

/// What multiplies a head's finished results, beyond the softmax's own factor.
struct ResultFactors {
  float values;  ///< The output, and dv.
  float scores;  ///< dq and dk.

  static FULMEN_DEVICE ResultFactors of(const AttentionProblem& problem,
                                        const AttentionVariant& variant, int index, int kv_head) {
    return {variant.dropout.factor * input_scale(variant.v_scale, problem, index, kv_head),
            problem.scale * input_scale(variant.k_scale, problem, index, kv_head)};
  }
};

struct alignas(16) HeadState {
  DropoutStream stream;
  int batch = 0, head = 0, q_len = 0, k_len = 0;
  float scale = 0;  ///< Of raw products: to scores, or to the argument of the softcap's tanh.
  float q_scale = 1, value_factor = 1, slope = 0;
  AlibiOrigin origin;
};

/// Lies in shared memory, one for each warp, whose lanes all call it. The warp has 16 x kColumns
/// scores. When kTurned, rows are keys and columns queries.
template <int kColumns, bool kTurned, ScoreClass kClass = ScoreClass::kAll>
class HeadTerms {
 public:
  using Scores = Accumulator<kColumns>;
  using Dropped = DroppedScores<kColumns, kTurned>;
  static constexpr bool kArithmetic = has_arithmetic(kClass);

  /// `index` is the sequence's, for sequence_at. Every lane works the terms out, because after so
  /// long a branch for one lane the compiler no longer trusts the warp to be together.
  FULMEN_DEVICE void open(const AttentionProblem& problem, const AttentionVariant& variant,
                          const Sequence& sequence, int index, int head) {
    HeadState terms;
    terms.scale = problem.scale;
    terms.batch = index, terms.head = head;
    terms.q_len = sequence.q_len, terms.k_len = sequence.k_len;
    if constexpr (kArithmetic) {
      const int kv_head = head / (problem.heads / problem.kv_heads);
      const ResultFactors factors = ResultFactors::of(problem, variant, index, kv_head);
      if (kClass == ScoreClass::kAll)
        terms.q_scale = input_scale(variant.q_scale, problem, index, head);
      float scale = factors.scores * terms.q_scale;
      if (variant.softcap > 0) scale *= fast_reciprocal(bounded_softcap(variant));
      terms.scale = clamped(scale, -FLT_MAX, FLT_MAX);
      terms.value_factor = factors.values;
      terms.slope = head_value(variant.alibi_slopes, problem, index, head, 0.0F);
      terms.origin =
          AlibiOrigin::at(index < problem.batch ? first_position(problem, sequence, index) : 0);
      if (variant.dropout.active()) terms.stream = variant.dropout.stream(index, head);
    }
    __syncwarp();
    if (lane_index() == 0) terms_ = terms;
    __syncwarp();
  }

  FULMEN_DEVICE const HeadState& terms() const { return terms_; }

  static FULMEN_DEVICE bool drops(const AttentionVariant& variant) {
    return kArithmetic && variant.dropout.threshold.drops;
  }

  /// What dropout removes. That needs no scores, so it can hide a wait.
  FULMEN_DEVICE Dropped dropped(const AttentionVariant& variant, ScorePlace place) const {
    Dropped bits;
    if (drops(variant)) bits.draw(terms_.stream, variant.dropout.threshold, place.query, place.key);
    return bits;
  }

  /// Clears those weights. The factor of the others is in ResultFactors.
  template <typename Weights>
  static FULMEN_DEVICE void drop(const AttentionVariant& variant, Weights& weights,
                                 const Dropped& bits) {
    if (drops(variant)) bits.clear_in(weights);
  }
  template <typename Weights>
  FULMEN_DEVICE void drop(const AttentionVariant& variant, Weights& weights,
                          ScorePlace place) const {
    if (drops(variant)) dropped(variant, place).clear_in(weights);
  }

  /// Turns raw products dO V^T into the weights' gradients less delta, which the weights then
  /// multiply to give the gradient of the final scores.
  template <typename Values>
  FULMEN_DEVICE void centre(const AttentionVariant& variant, Scores& dweights, const Dropped& bits,
                            Values delta) const {
    drop(variant, dweights, bits);
    const float factor = value_factor();
#pragma unroll
    for (int i = 0; i < dweights.kSize; ++i) dweights[i] = fmaf(dweights[i], factor, -delta(i));
  }

  /// q_scale is not among the ResultFactors, as it differs among the heads that add up to one dk.
  FULMEN_DEVICE void apply_q_scale(const AttentionVariant& variant, Scores& dweights) const {
    if (kClass == ScoreClass::kAll && !variant.q_scale.is_one())
      dweights.scale_rows({terms_.q_scale, terms_.q_scale});
  }

 protected:
  FULMEN_DEVICE float value_factor() const { return kArithmetic ? terms_.value_factor : 1.0F; }

  HeadState terms_;
};

}  // namespace fulmen::kernels::cuda

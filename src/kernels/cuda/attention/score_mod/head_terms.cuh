// What a score modifier means for the head that a warp works on, as far as that takes no bias or
// mask.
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
                                        const ScoreModParams& mod_params, int index, int kv_head) {
    return {mod_params.dropout.factor * input_scale(mod_params.v_scale, problem, index, kv_head),
            problem.scale * input_scale(mod_params.k_scale, problem, index, kv_head)};
  }
};

struct alignas(16) HeadState {
  DropoutStream stream;
  int batch = 0, head = 0, q_len = 0, k_len = 0;
  float scale = 0;  ///< Of raw products: to scores, or to the argument of the softcap's tanh.
  float q_scale = 1, value_factor = 1, slope = 0;
  AlibiOrigin origin;
  int q_start = 0, k_start = 0;  ///< Masks count packed rows.
};

/// Lies in shared memory, one for each warp, whose lanes all call it. The warp has 16 x kColumns
/// scores. When kTransposed, rows are keys and columns queries.
template <int kColumns, bool kTransposed, ScoreClass kClass = ScoreClass::kAll>
class HeadTerms {
 public:
  using Scores = Accumulator<kColumns>;
  using Dropped = DroppedScores<kColumns, kTransposed>;
  static constexpr bool kArithmetic = has_arithmetic(kClass);

  /// `index` is the sequence's, for sequence_at. Every lane works the terms out, because after so
  /// long a branch for one lane the compiler no longer trusts the warp to be together.
  FULMEN_DEVICE void open(const AttentionProblem& problem, const ScoreModParams& mod_params,
                          const Sequence& sequence, int index, int head) {
    HeadState terms;
    terms.scale = problem.scale;
    terms.batch = index, terms.head = head;
    terms.q_len = sequence.q_len, terms.k_len = sequence.k_len;
    if constexpr (has_loads(kClass))
      terms.q_start = sequence.q_start, terms.k_start = sequence.k_start;
    if constexpr (kArithmetic) {
      const int kv_head = head / (problem.heads / problem.kv_heads);
      const ResultFactors factors = ResultFactors::of(problem, mod_params, index, kv_head);
      if (kClass == ScoreClass::kAll)
        terms.q_scale = input_scale(mod_params.q_scale, problem, index, head);
      float scale = factors.scores * terms.q_scale;
      if (mod_params.softcap > 0) scale *= fast_reciprocal(bounded_softcap(mod_params));
      terms.scale = clamped(scale, -FLT_MAX, FLT_MAX);
      terms.value_factor = factors.values;
      terms.slope = head_value(mod_params.alibi_slopes, problem, index, head, 0.0F);
      terms.origin =
          AlibiOrigin::at(index < problem.batch ? first_position(problem, sequence, index) : 0);
      if (mod_params.dropout.active()) terms.stream = mod_params.dropout.stream(index, head);
    }
    __syncwarp();
    if (lane_index() == 0) terms_ = terms;
    __syncwarp();
  }

  FULMEN_DEVICE const HeadState& terms() const { return terms_; }

  static FULMEN_DEVICE bool drops(const ScoreModParams& mod_params) {
    return kArithmetic && mod_params.dropout.threshold.drops;
  }

  /// What dropout removes. That needs no scores, so it can hide a wait.
  FULMEN_DEVICE Dropped dropped(const ScoreModParams& mod_params, ScorePlace place) const {
    Dropped bits;
    if (drops(mod_params))
      bits.draw(terms_.stream, mod_params.dropout.threshold, place.query, place.key);
    return bits;
  }

  /// Clears those probabilities. The factor of the others is in ResultFactors.
  template <typename Probs>
  static FULMEN_DEVICE void drop(const ScoreModParams& mod_params, Probs& probs,
                                 const Dropped& bits) {
    if (drops(mod_params)) bits.clear_in(probs);
  }
  template <typename Probs>
  FULMEN_DEVICE void drop(const ScoreModParams& mod_params, Probs& probs, ScorePlace place) const {
    if (drops(mod_params)) dropped(mod_params, place).clear_in(probs);
  }

  /// Turns raw products dO V^T into the probabilities' gradients less delta, which the
  /// probabilities then multiply to give the gradient of the final scores.
  template <typename Values>
  FULMEN_DEVICE void centre(const ScoreModParams& mod_params, Scores& dprobs, const Dropped& bits,
                            Values delta) const {
    drop(mod_params, dprobs, bits);
    const float factor = value_factor();
#pragma unroll
    for (int i = 0; i < dprobs.kSize; ++i) dprobs[i] = fmaf(dprobs[i], factor, -delta(i));
  }

  /// q_scale is not among the ResultFactors, as it differs among the heads that add up to one dk.
  FULMEN_DEVICE void apply_q_scale(const ScoreModParams& mod_params, Scores& dprobs) const {
    if (kClass == ScoreClass::kAll && !mod_params.q_scale.is_one())
      dprobs.scale_rows({terms_.q_scale, terms_.q_scale});
  }

 protected:
  FULMEN_DEVICE float value_factor() const { return kArithmetic ? terms_.value_factor : 1.0F; }

  HeadState terms_;
};

}  // namespace fulmen::kernels::cuda

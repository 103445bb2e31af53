// Applies the score modifiers of kernels/params/score_mod.h to a warp's 16 rows of scores.
//
// Each option is a loop over the registers behind a branch that the whole warp takes alike, so one
// kernel serves every combination and pays only for those in use. All state lies in shared memory
// that is the warp's own. For each step a kernel calls, from all lanes:
//
//   open     if the head or the sequence is new;
//   fetch    as early as it can, once the step before is done with;
//   apply or skip; in the backward pass, differentiate, or its two halves.
//
// Causality, windows and the sequence's end remain the kernel's to hide, by selection, after apply.
// The score modifier waits for all of the thread's asynchronous copies when it needs its own.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/cuda/attention/backward_softmax.cuh"
#include "kernels/cuda/attention/masking.cuh"
#include "kernels/cuda/attention/score_mod/arithmetic.cuh"
#include "kernels/cuda/attention/score_mod/bias_loader.cuh"
#include "kernels/cuda/attention/tile_steps.h"

namespace fulmen::kernels::cuda {

FULMEN_DEVICE Step uniform(const Step& step) {
  return {uniform(step.left), uniform(step.first), uniform(step.head),
          StepMask(uniform(static_cast<int>(step.mask)))};
}

/// For 16 held rows from `row` on, which are keys or else queries.
template <bool kKeys>
FULMEN_DEVICE ScorePlace place_in(const Step& step, int row) {
  return {kKeys ? step.first : row, kKeys ? row : step.first, step.mask};
}

/// kExact keeps fp32's accuracy.
template <int kColumns, bool kTransposed = false, ScoreClass kClass = ScoreClass::kAll,
          bool kExact = false>
class ScoreMod : public HeadTerms<kColumns, kTransposed, kClass> {
  using Terms = HeadTerms<kColumns, kTransposed, kClass>;
  using Terms::kArithmetic;
  using Terms::terms_;
  static constexpr bool kLoads = has_loads(kClass);

 public:
  using Scores = Accumulator<kColumns>;
  using Dropped = typename Terms::Dropped;

  /// Starts to copy the step's bias, or else its mask.
  FULMEN_DEVICE void fetch(const ScoreModParams& mod_params, ScorePlace place) {
    if constexpr (kLoads) {
      const ScoreTensor& bias = mod_params.bias;
      if (!bias.present()) return fetch_mask(mod_params, place);
      if (bias.dtype == DType::kFloat32) {
        window_.template fetch<float>(source(bias, 4, place));
      } else {
        window_.template fetch<std::uint16_t>(source(bias, 2, place));
      }
    }
  }

  FULMEN_DEVICE void skip() const {
    if constexpr (kLoads) window_.wait();
  }

  /// Whether ALiBi lifts these scores above those met before, so that a softmax needs a new
  /// reference. Its walk goes down from the last key, or else starts at the diagonal.
  FULMEN_DEVICE bool rises(const ScoreModParams& mod_params, ScorePlace place,
                           bool from_last) const {
    if (!slopes(mod_params)) return false;
    const int above = uniform(place.key - terms_.origin.near - place.query);
    return above > -2 * kColumns && (from_last || above < 2 * kColumns);
  }

  /// Changes raw products. The result times them gives the final scores.
  FULMEN_DEVICE float apply(const ScoreModParams& mod_params, Scores& scores, ScorePlace place) {
    if (caps(mod_params)) take_tanh<kExact>(scores, terms_.scale);
    return add_and_mask(mod_params, scores, place);
  }

  /// Turns raw products into probabilities before dropout. hide(scores) sets those that the kernel
  /// hides to -inf. A softcap's derivative goes to chain(i, factor).
  template <typename Values, typename Hide, typename Chain>
  FULMEN_DEVICE void recompute(const ScoreModParams& mod_params, Scores& scores, ScorePlace place,
                               Values lse, const Hide& hide, const Chain& chain) {
    if (caps(mod_params)) {
      take_tanh<kExact>(scores, terms_.scale);
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) chain(i, tanh_slope(scores[i]));
    }
    exact_probs(scores, add_and_mask(mod_params, scores, place), lse, hide);
  }

  /// A whole backward step. `scores` becomes dv's factor, the probabilities after dropout, and
  /// `dprobs` that of dq and dk. ResultFactors has the rest.
  template <typename Values, typename Hide>
  FULMEN_DEVICE void differentiate(const ScoreModParams& mod_params, Scores& scores, Scores& dprobs,
                                   ScorePlace place, const Dropped& dropped, Values lse,
                                   Values delta, const Hide& hide) {
    this->centre(mod_params, dprobs, dropped, delta);
    this->apply_q_scale(mod_params, dprobs);
    recompute(mod_params, scores, place, lse, hide, [&](int i, float by) { dprobs[i] *= by; });
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) dprobs[i] *= scores[i];
    Terms::drop(mod_params, scores, dropped);
  }

  /// The same in two halves, of which the first needs no dP. `careful` says that the kernel hides
  /// some scores, or that an LSE is huge.
  template <typename Values, typename Hide>
  FULMEN_DEVICE void begin_gradients(const ScoreModParams& mod_params, Scores& scores,
                                     ScorePlace place, Values lse, bool careful, const Hide& hide) {
    if constexpr (kClass != ScoreClass::kAll) {
      if (caps(mod_params)) return take_tanh<kExact>(scores, terms_.scale);
      const float scale = add_and_mask(mod_params, scores, place);
      if (careful) return exact_probs(scores, scale, lse, hide);
      recompute_probs(scores, scale, lse);
    }
  }

  template <typename T, typename Values, typename Hide>
  FULMEN_DEVICE void end_gradients(const ScoreModParams& mod_params, Scores& scores, Scores& dprobs,
                                   ScorePlace place, const Dropped& dropped, Values lse,
                                   Values delta, bool careful, const Hide& hide,
                                   Operand<T, kColumns>& dscores) {
    if constexpr (kClass == ScoreClass::kAll) {
      differentiate(mod_params, scores, dprobs, place, dropped, lse, delta, hide);
      dscores.round_from(dprobs);
    } else {
      Terms::drop(mod_params, dprobs, dropped);
      const float factor = this->value_factor();
      const auto centred = [&](int i) { return fmaf(dprobs[i], factor, -delta(i)); };
      if (!caps(mod_params)) {
        round_each(dscores, [&](int i) { return scores[i] * centred(i); });
      } else if (!careful && !slopes(mod_params)) {
        capped_gradients(dscores, scores, bounded_softcap(mod_params), lse, centred);
      } else {
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i) dprobs[i] = tanh_slope(scores[i]) * centred(i);
        exact_probs(scores, add_and_mask(mod_params, scores, place), lse, hide);
        round_each(dscores, [&](int i) { return scores[i] * dprobs[i]; });
      }
      Terms::drop(mod_params, scores, dropped);
    }
  }

  FULMEN_DEVICE auto& window() { return window_; }

  FULMEN_DEVICE WindowSource source(const ScoreTensor& tensor, int bytes, ScorePlace place) const {
    return {static_cast<const char*>(tensor.data) +
                tensor.offset(terms_.batch, terms_.head, 0, 0) * bytes,
            tensor.query_stride,
            tensor.key_stride,
            place.query,
            place.key,
            terms_.q_len,
            terms_.k_len};
  }

 private:
  static FULMEN_DEVICE bool caps(const ScoreModParams& mod_params) {
    return kArithmetic && mod_params.softcap > 0;
  }
  static FULMEN_DEVICE bool slopes(const ScoreModParams& mod_params) {
    return kArithmetic && mod_params.alibi_slopes.present();
  }

  /// A build for all options has no registers to spare, and takes such a step as kBlocks.
  static FULMEN_DEVICE bool reads_bits(ScorePlace place) {
    return kClass == ScoreClass::kLoaded && place.mask == StepMask::kBits;
  }

  /// As for padding.
  static FULMEN_DEVICE bool masks_whole_keys(const ScoreModParams& mod_params) {
    return mod_params.mask.query_stride == 0 && !mod_params.blocks.states.present();
  }

  /// All that comes after the softcap's tanh.
  FULMEN_DEVICE float add_and_mask(const ScoreModParams& mod_params, Scores& scores,
                                   ScorePlace place) {
    float scale = caps(mod_params) ? bounded_softcap(mod_params) : terms_.scale;
    if constexpr (kLoads) {
      if (mod_params.bias.present()) {
        add_bias(mod_params.bias, scores, scale, place);
        fetch_mask(mod_params, place);
        scale = 1.0F;
      }
    }
    if (slopes(mod_params)) {
      add_alibi<kTransposed, kExact>(scores, scale, terms_, place);
      scale = 1.0F;
    }
    if constexpr (kLoads) {
      // -inf must stay -inf when it is scaled.
      if (any_lane(!(scale >= FLT_MIN))) {
        finalise_scores(scores, scale);
        scale = 1.0F;
      }
      if (place.mask != StepMask::kNone) hide(mod_params, scores, place);
    }
    return scale;
  }

  template <typename Values, typename Hide>
  static FULMEN_DEVICE void exact_probs(Scores& scores, float scale, Values lse, const Hide& hide) {
    finalise_scores(scores, scale);
    hide(scores);
    recompute_final_probs(scores, lse);
  }

  FULMEN_DEVICE WindowSource mask_source(const ScoreTensor& mask, ScorePlace place) const {
    WindowSource from = source(mask, 1, place);
    from.plane += mask.offset(0, 0, terms_.q_start, terms_.k_start);
    return from;
  }

  FULMEN_DEVICE void fetch_mask(const ScoreModParams& mod_params, ScorePlace place) {
    if (place.mask == StepMask::kNone) return;
    if (reads_bits(place)) return window_.fetch_bits(mod_params.blocks, terms_, place);
    if (!mod_params.mask.present()) return;
    if (masks_whole_keys(mod_params)) return;
    window_.template fetch<std::uint8_t>(mask_source(mod_params.mask, place));
  }

  FULMEN_DEVICE void add_bias(const ScoreTensor& bias, Scores& scores, float scale,
                              ScorePlace place) {
    const auto add = [&](int i, float value) { scores[i] = fmaf(scores[i], scale, value); };
    window_.wait();
    if (bias.dtype == DType::kFloat32) {
      const WindowSource from = source(bias, 4, place);
      window_.template read<float, 0>(from, add);
      window_.template fetch<float>(from, 1);
      window_.wait();
      window_.template read<float, 1>(from, add);
    } else if (bias.dtype == DType::kFloat16) {
      window_.template read_halves<__half>(source(bias, 2, place), add);
    } else {
      window_.template read_halves<__nv_bfloat16>(source(bias, 2, place), add);
    }
  }

  FULMEN_DEVICE void hide(const ScoreModParams& mod_params, Scores& scores, ScorePlace place) {
    if (reads_bits(place)) return window_.hide_by_bits(scores, place);
    const WindowSource from = mask_source(mod_params.mask, place);
    if (masks_whole_keys(mod_params)) return hide_keys(from, scores);
    window_.wait();
    const BlockMap& map = mod_params.blocks;
    if (place.mask != StepMask::kDense && map.states.present()) {
      if (mod_params.mask.present()) {
        window_.overlay(from, map, terms_);
      } else {
        window_.expand(from, map, terms_);
      }
    }
    window_.template read<std::uint8_t>(
        from, [&](int i, std::uint8_t kept) { scores[i] = kept != 0 ? scores[i] : -kInfinity; });
  }

  /// Reads the mask's one row through L1. Copies into the window would bypass that, and every warp
  /// of the GPU would queue for the same few lines of L2.
  static FULMEN_DEVICE void hide_keys(const WindowSource& from, Scores& scores) {
    const int lane = static_cast<int>(fresh_lane());
    const auto kept = [&](int offset) {
      const int key = from.key + offset;
      return key >= 0 && key < from.k_len && from.plane[key * from.key_stride] != 0;
    };
    if constexpr (kTransposed) {
      const bool rows[2] = {kept(fragment_row(lane, 0)), kept(fragment_row(lane, 1))};
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        scores[i] = rows[fragment_half(i)] ? scores[i] : -kInfinity;
      }
    } else {
      bool own[kColumns / 32];
#pragma unroll
      for (int word = 0; word < kColumns / 32; ++word) own[word] = kept(32 * word + lane);
#pragma unroll
      for (int word = 0; word < kColumns / 32; ++word) {
        const unsigned bits = __ballot_sync(kWholeWarp, own[word]) >> fragment_column(lane, 0);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          float& score = scores[16 * word + i];
          score = (bits >> fragment_column(0, i) & 1) != 0 ? score : -kInfinity;
        }
      }
    }
  }

  Optional<kLoads, ScoreWindow<kColumns, kTransposed>> window_;
};

}  // namespace fulmen::kernels::cuda

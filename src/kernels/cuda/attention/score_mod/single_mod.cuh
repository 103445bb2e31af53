// A score modifier for runs of steps that hide nothing, in calls with just one option.
//
// While the tensor cores run, a branch or a read of shared memory costs a warp as much as a dozen
// scores. So a kernel gives such runs a loop of their own, with this in place of ScoreMod: it
// lies in registers, and knows its option when it is compiled.
#pragma once

#include "kernels/cuda/attention/score_mod/score_mod.cuh"

namespace fulmen::kernels::cuda {

/// T is the inputs' type. It takes over from a ScoreMod that has fetched the run's first step,
/// and leaves the step after the run fetched.
template <SingleOption kOption, typename T, int kColumns, bool kTransposed, ScoreClass kClass>
class SingleMod {
 public:
  using Mod = ScoreMod<kColumns, kTransposed, kClass>;
  using Scores = Accumulator<kColumns>;
  using Dropped = typename Mod::Dropped;

  FULMEN_DEVICE SingleMod(Mod& mod, const ScoreModParams& mod_params, ScorePlace first)
      : score_mod_(mod), mod_params_(mod_params), terms_(mod.terms()) {
    if constexpr (kOption == SingleOption::kBias) {
      const WindowSource source = mod.source(mod_params.bias, 2, first);
      bias_ = mod.window().template own_chunk<T>(source);
    }
  }

  FULMEN_DEVICE Dropped dropped(ScorePlace place) const {
    Dropped bits;
    if (kDrops) bits.draw(terms_.stream, mod_params_.dropout.threshold, place.query, place.key);
    return bits;
  }

  template <typename Probs>
  static FULMEN_DEVICE void drop(Probs& probs, const Dropped& bits) {
    if (kDrops) bits.clear_in(probs);
  }

  /// Changes raw products. The result times them gives the final scores.
  FULMEN_DEVICE float apply(Scores& scores, ScorePlace place) {
    if constexpr (kOption == SingleOption::kSoftcap) {
      take_tanh<false>(scores, terms_.scale);
      return bounded_softcap(mod_params_);
    } else if constexpr (kOption == SingleOption::kAlibi) {
      add_alibi<kTransposed, false>(scores, terms_.scale, terms_, place);
      return 1.0F;
    } else if constexpr (kOption == SingleOption::kBias) {
      add_bias(scores);
      return 1.0F;
    }
    return terms_.scale;
  }

  /// Whether the backward pass must know if an LSE is huge.
  static constexpr bool kMindsHuge =
      kOption == SingleOption::kDropout || kOption == SingleOption::kMask;

  /// As in ScoreMod.
  template <typename Values>
  FULMEN_DEVICE void begin_gradients(Scores& scores, ScorePlace place, Values lse, bool huge) {
    const float scale = apply(scores, place);
    if constexpr (kMindsHuge) {
      if (!huge) return recompute_probs(scores, scale, lse);
      finalise_scores(scores, scale);
    }
    if constexpr (kOption != SingleOption::kSoftcap) recompute_final_probs(scores, lse);
  }

  template <typename Values>
  FULMEN_DEVICE void end_gradients(Scores& scores, Scores& dprobs, const Dropped& bits, Values lse,
                                   Values delta, Operand<T, kColumns>& dscores) const {
    drop(dprobs, bits);
    const float factor = has_arithmetic(kClass) ? terms_.value_factor : 1.0F;
    const auto centred = [&](int i) { return fmaf(dprobs[i], factor, -delta(i)); };
    if constexpr (kOption == SingleOption::kSoftcap) {
      capped_gradients(dscores, scores, bounded_softcap(mod_params_), lse, centred);
    } else {
      round_each(dscores, [&](int i) { return scores[i] * centred(i); });
    }
    drop(scores, bits);
  }

 private:
  static constexpr bool kDrops = kOption == SingleOption::kDropout;

  /// Tiles of queries step down through the keys, and tiles of keys up through the queries.
  FULMEN_DEVICE void add_bias(Scores& scores) {
    auto& window = score_mod_.window();
    const std::int64_t stride = mod_params_.bias.query_stride;
    window.wait();
    window.template read_aligned<T>(
        [&](int i, float bias) { scores[i] = fmaf(scores[i], terms_.scale, bias); });
    bias_ += 2 * kColumns * (kTransposed ? stride : -1);
    window.template fetch_whole<T>(bias_, stride);
  }

  Mod& score_mod_;
  const ScoreModParams& mod_params_;
  HeadState terms_;
  const char* bias_;
};

/// Calls visit(a SingleMod) for the call's option, which is one that the class has.
template <typename T, int kColumns, bool kTransposed, ScoreClass kClass, typename Visit>
FULMEN_DEVICE void with_single_mod(SingleOption option,
                                   ScoreMod<kColumns, kTransposed, kClass>& mod,
                                   const ScoreModParams& mod_params, ScorePlace first,
                                   const Visit& visit) {
  const auto with = [&]<SingleOption kOption>() {
    visit(SingleMod<kOption, T, kColumns, kTransposed, kClass>(mod, mod_params, first));
  };
  if constexpr (kClass == ScoreClass::kLoaded) {
    if (option == SingleOption::kMask) return with.template operator()<SingleOption::kMask>();
    with.template operator()<SingleOption::kBias>();
  } else if (option == SingleOption::kSoftcap) {
    with.template operator()<SingleOption::kSoftcap>();
  } else if (option == SingleOption::kAlibi) {
    with.template operator()<SingleOption::kAlibi>();
  } else {
    with.template operator()<SingleOption::kDropout>();
  }
}

}  // namespace fulmen::kernels::cuda

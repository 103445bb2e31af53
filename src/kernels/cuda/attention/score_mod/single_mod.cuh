// A hook for runs of steps that hide nothing, in calls with just one option.
//
// While the tensor cores run, a branch or a read of shared memory costs a warp as much as a dozen
// scores. So a kernel gives such runs a loop of their own, with this in place of ScoreChanges: it
// lies in registers, and knows its option when it is compiled.
#pragma once

#include "kernels/cuda/attention/score_mod/score_mod.cuh"

namespace fulmen::kernels::cuda {

/// T is the inputs' type. It takes over from a ScoreChanges that has fetched the run's first step,
/// and leaves the step after the run fetched.
template <SoleOption kOption, typename T, int kColumns, bool kTurned, ScoreClass kClass>
class SoleChange {
 public:
  using Changes = ScoreChanges<kColumns, kTurned, kClass>;
  using Scores = Accumulator<kColumns>;
  using Dropped = typename Changes::Dropped;

  FULMEN_DEVICE SoleChange(Changes& changes, const AttentionVariant& variant, ScorePlace first)
      : changes_(changes), variant_(variant), terms_(changes.terms()) {
    if constexpr (kOption == SoleOption::kBias) {
      const WindowSource source = changes.source(variant.bias, 2, first);
      bias_ = changes.window().template own_chunk<T>(source);
    }
  }

  FULMEN_DEVICE Dropped dropped(ScorePlace place) const {
    Dropped bits;
    if (kDrops) bits.draw(terms_.stream, variant_.dropout.threshold, place.query, place.key);
    return bits;
  }

  template <typename Weights>
  static FULMEN_DEVICE void drop(Weights& weights, const Dropped& bits) {
    if (kDrops) bits.clear_in(weights);
  }

  /// Changes raw products. The result times them gives the final scores.
  FULMEN_DEVICE float apply(Scores& scores, ScorePlace place) {
    if constexpr (kOption == SoleOption::kSoftcap) {
      take_tanh<false>(scores, terms_.scale);
      return bounded_softcap(variant_);
    } else if constexpr (kOption == SoleOption::kAlibi) {
      add_alibi<kTurned, false>(scores, terms_.scale, terms_, place);
      return 1.0F;
    } else if constexpr (kOption == SoleOption::kBias) {
      add_bias(scores);
      return 1.0F;
    }
    return terms_.scale;
  }

  /// Whether the backward pass must know if an LSE is huge.
  static constexpr bool kMindsHuge = kOption == SoleOption::kDropout;

  /// As in ScoreChanges.
  template <typename Values>
  FULMEN_DEVICE void begin_gradients(Scores& scores, ScorePlace place, Values lse, bool huge) {
    const float scale = apply(scores, place);
    if constexpr (kMindsHuge) {
      if (!huge) return recompute_weights(scores, scale, lse);
      finalise_scores(scores, scale);
    }
    if constexpr (kOption != SoleOption::kSoftcap) recompute_final_weights(scores, lse);
  }

  template <typename Values>
  FULMEN_DEVICE void end_gradients(Scores& scores, Scores& dweights, const Dropped& bits,
                                   Values lse, Values delta, Operand<T, kColumns>& dscores) const {
    drop(dweights, bits);
    const float factor = has_arithmetic(kClass) ? terms_.value_factor : 1.0F;
    const auto centred = [&](int i) { return fmaf(dweights[i], factor, -delta(i)); };
    if constexpr (kOption == SoleOption::kSoftcap) {
      capped_gradients(dscores, scores, bounded_softcap(variant_), lse, centred);
    } else {
      round_each(dscores, [&](int i) { return scores[i] * centred(i); });
    }
    drop(scores, bits);
  }

 private:
  static constexpr bool kDrops = kOption == SoleOption::kDropout;

  /// Tiles of queries step down through the keys, and tiles of keys up through the queries.
  FULMEN_DEVICE void add_bias(Scores& scores) {
    auto& window = changes_.window();
    const std::int64_t stride = variant_.bias.query_stride;
    window.wait();
    window.template read_aligned<T>(
        [&](int i, float bias) { scores[i] = fmaf(scores[i], terms_.scale, bias); });
    bias_ += 2 * kColumns * (kTurned ? stride : -1);
    window.template fetch_whole<T>(bias_, stride);
  }

  Changes& changes_;
  const AttentionVariant& variant_;
  HeadState terms_;
  const char* bias_;
};

/// Calls visit(a SoleChange) for the call's option, which is one that the class has.
template <typename T, int kColumns, bool kTurned, ScoreClass kClass, typename Visit>
FULMEN_DEVICE void with_sole_change(SoleOption option,
                                    ScoreChanges<kColumns, kTurned, kClass>& changes,
                                    const AttentionVariant& variant, ScorePlace first,
                                    const Visit& visit) {
  const auto with = [&]<SoleOption kOption>() {
    visit(SoleChange<kOption, T, kColumns, kTurned, kClass>(changes, variant, first));
  };
  if constexpr (kClass == ScoreClass::kLoaded) {
    with.template operator()<SoleOption::kBias>();
  } else if (option == SoleOption::kSoftcap) {
    with.template operator()<SoleOption::kSoftcap>();
  } else if (option == SoleOption::kAlibi) {
    with.template operator()<SoleOption::kAlibi>();
  } else {
    with.template operator()<SoleOption::kDropout>();
  }
}

}  // namespace fulmen::kernels::cuda

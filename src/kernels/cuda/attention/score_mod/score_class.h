// The classes of kernel builds, by what their hook (score_mod.cuh) can do to the scores.
//
// Code for an option costs time even where it is branched round: it crowds the instruction cache,
// and takes registers. So Hopper has a build for each half of the options, beside one for all.
#pragma once

#include <cstdint>

#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cuda {

enum class ScoreClass : std::uint8_t {
  kPlain,       ///< No hook. Sinks and the value dim need none.
  kArithmetic,  ///< Softcap, ALiBi, dropout, and the scales of k and v.
  kLoaded,      ///< Bias and masks.
  kAll,
};

FULMEN_HOST_DEVICE constexpr bool has_hook(ScoreClass of) { return of != ScoreClass::kPlain; }
FULMEN_HOST_DEVICE constexpr bool has_arithmetic(ScoreClass of) {
  return of == ScoreClass::kArithmetic || of == ScoreClass::kAll;
}
FULMEN_HOST_DEVICE constexpr bool has_loads(ScoreClass of) {
  return of == ScoreClass::kLoaded || of == ScoreClass::kAll;
}

/// The least that can serve a call.
inline ScoreClass score_class(const AttentionVariant& variant) {
  const bool loads = variant.has_mask() || variant.bias.present();
  const bool arithmetic = variant.softcap > 0 || variant.alibi_slopes.present() ||
                          variant.dropout.active() || !variant.k_scale.is_one() ||
                          !variant.v_scale.is_one();
  if ((loads && arithmetic) || !variant.q_scale.is_one()) return ScoreClass::kAll;
  if (loads) return ScoreClass::kLoaded;
  return arithmetic ? ScoreClass::kArithmetic : ScoreClass::kPlain;
}

/// An option that has loops of its own (single_mod.cuh) when no other comes with it.
enum class SoleOption : std::uint8_t { kNone, kSoftcap, kAlibi, kDropout, kBias };

inline SoleOption sole_option(const AttentionVariant& variant, DType dtype) {
  constexpr float kLargestCap = 200.0F;  // Keeps every LSE below kHugeScore.
  const ScoreTensor& bias = variant.bias;
  const bool caps = variant.softcap > 0;
  const bool slopes = variant.alibi_slopes.present();
  const bool drops = variant.dropout.threshold.drops;
  if (variant.has_mask() || int{caps} + int{slopes} + int{drops} + int{bias.present()} != 1) {
    return SoleOption::kNone;
  }
  if (caps) return variant.softcap <= kLargestCap ? SoleOption::kSoftcap : SoleOption::kNone;
  if (!bias.present()) return slopes ? SoleOption::kAlibi : SoleOption::kDropout;
  const bool in_chunks = bias.key_stride == 1 &&
                         reinterpret_cast<std::uintptr_t>(bias.data) % 16 == 0 &&
                         (bias.batch_stride | bias.head_stride | bias.query_stride) % 8 == 0;
  return in_chunks && bias.dtype == dtype ? SoleOption::kBias : SoleOption::kNone;
}

constexpr bool has_sole_options(ScoreClass of) { return has_hook(of) && of != ScoreClass::kAll; }

}  // namespace fulmen::kernels::cuda

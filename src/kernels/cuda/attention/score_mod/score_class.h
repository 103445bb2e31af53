// The classes of kernel builds, by what their score modifier (score_mod.cuh) can do to the scores.
//
// Code for an option costs time even where it is branched round: it crowds the instruction cache,
// and takes registers. So Hopper has a build for each half of the options, beside one for all.
#pragma once

#include <cstdint>

#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cuda {

enum class ScoreClass : std::uint8_t {
  kPlain,       ///< No score modifier. Sinks and the value dim need none.
  kArithmetic,  ///< Softcap, ALiBi, dropout, and the scales of k and v.
  kLoaded,      ///< Bias and masks.
  kAll,
};

FULMEN_HOST_DEVICE constexpr bool has_score_mod(ScoreClass of) { return of != ScoreClass::kPlain; }
FULMEN_HOST_DEVICE constexpr bool has_arithmetic(ScoreClass of) {
  return of == ScoreClass::kArithmetic || of == ScoreClass::kAll;
}
FULMEN_HOST_DEVICE constexpr bool has_loads(ScoreClass of) {
  return of == ScoreClass::kLoaded || of == ScoreClass::kAll;
}

/// The least that can serve a call.
inline ScoreClass score_class(const ScoreModParams& mod_params) {
  const bool loads = mod_params.loaded_mods() > 0;
  const bool arithmetic = mod_params.computed_mods() > 0 || mod_params.dropout.active() ||
                          !mod_params.k_scale.is_one() || !mod_params.v_scale.is_one();
  if ((loads && arithmetic) || !mod_params.q_scale.is_one()) return ScoreClass::kAll;
  if (loads) return ScoreClass::kLoaded;
  return arithmetic ? ScoreClass::kArithmetic : ScoreClass::kPlain;
}

/// An option that has loops of its own (single_mod.cuh) when no other comes with it.
enum class SingleOption : std::uint8_t { kNone, kSoftcap, kAlibi, kDropout, kBias, kMask };

inline SingleOption single_option(const ScoreModParams& mod_params, DType dtype) {
  constexpr float kLargestCap = 200.0F;  // Keeps every LSE below kHugeScore.
  const ScoreTensor& bias = mod_params.bias;
  const bool drops = mod_params.dropout.threshold.drops;
  if (mod_params.computed_mods() + mod_params.loaded_mods() + int{drops} != 1)
    return SingleOption::kNone;
  if (mod_params.has_mask()) return SingleOption::kMask;
  if (mod_params.alibi_slopes.present()) return SingleOption::kAlibi;
  if (drops) return SingleOption::kDropout;
  if (mod_params.softcap > 0 && mod_params.softcap <= kLargestCap) return SingleOption::kSoftcap;
  if (!bias.present()) return SingleOption::kNone;
  const bool in_chunks = bias.key_stride == 1 &&
                         reinterpret_cast<std::uintptr_t>(bias.data) % 16 == 0 &&
                         (bias.batch_stride | bias.head_stride | bias.query_stride) % 8 == 0;
  return in_chunks && bias.dtype == dtype ? SingleOption::kBias : SingleOption::kNone;
}

constexpr bool has_single_options(ScoreClass of) {
  return has_score_mod(of) && of != ScoreClass::kAll;
}

}  // namespace fulmen::kernels::cuda

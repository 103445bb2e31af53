// The contract of the kernels that send tokens to their experts and bring the results back.
//
// Each token makes `top_k` choices. Sorted by expert, they become the rows of grouped products.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/params/gemm.h"

namespace fulmen::kernels {

inline constexpr int kMostExperts = 4096;
inline constexpr int kMostChoices = 32;
inline constexpr int kMostGroups = 32;

/// The larger key is chosen first: the larger logit, and then the lower expert. NaN beats all, so
/// that it reaches the result. No key is 0.
FULMEN_HOST_DEVICE std::uint64_t choice_key(float logit, int expert) {
  const auto bits = std::bit_cast<std::uint32_t>(logit + 0.0F);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const std::uint32_t order = is_nan ? ~0U : (bits >> 31 != 0 ? ~bits : bits | 1U << 31);
  return std::uint64_t{order} << 32 | ~static_cast<std::uint32_t>(expert);
}

FULMEN_HOST_DEVICE int expert_of(std::uint64_t key) {
  return static_cast<int>(~static_cast<std::uint32_t>(key));
}

/// As in SigmoidRouting.
struct SigmoidScores {
  bool is_used = false;
  const float* bias = nullptr;  ///< Optional.
  int group_size = 0;
  int top_groups = 0;  ///< 0 if all are open.
  float scale = 1;

  static FULMEN_HOST_DEVICE float weight(float logit) { return 1 / (1 + expf(-logit)); }
  [[nodiscard]] FULMEN_HOST_DEVICE float score(float logit, int expert) const {
    return weight(logit) + (bias != nullptr ? bias[expert] : 0);
  }

  /// By the sum of its two best scores, or NaN if it has one.
  template <typename Logits>
  [[nodiscard]] FULMEN_HOST_DEVICE std::uint64_t group_key(int group,
                                                           const Logits& logit_of) const {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int expert = group * group_size; expert < (group + 1) * group_size; ++expert) {
      const float own = score(logit_of(expert), expert);
      if (std::isnan(own)) return choice_key(own, group);
      second = max(second, min(best, own));
      best = max(best, own);
    }
    return choice_key(best + second, group);
  }

  /// What a weight is multiplied by, given the sum of the chosen ones.
  [[nodiscard]] FULMEN_HOST_DEVICE float factor(bool renormalize, float sum) const {
    return renormalize ? scale / (sum + 1e-20F) : scale;
  }
};

/// The lists are contiguous, and there is at least one token.
struct Routing {
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  /// Whether the softmax is over the chosen experts, or over all.
  bool renormalize = true;
  Matrix logits;                    ///< [tokens, experts]
  float* weights = nullptr;         ///< [tokens, top_k]
  std::int32_t* rows = nullptr;     ///< [tokens, top_k]: each choice's row.
  std::int32_t* sources = nullptr;  ///< [tokens * top_k]: each row's token.
  std::int32_t* ends = nullptr;     ///< [experts]: where each one's rows end.
  SigmoidScores sigmoid = {};
  const float* expert_scales = nullptr;  ///< Optional.

  FULMEN_HOST_DEVICE void set_choice(int token, int j, int expert, float weight) const {
    rows[token * top_k + j] = expert;
    weights[token * top_k + j] = expert_scales != nullptr ? weight * expert_scales[expert] : weight;
  }
};

/// A token's row of `out` is the weighted sum of its rows of `results`, in the order of choice.
struct CombineParams {
  Routing routing;
  int columns = 0;
  Matrix results;
  Matrix out;
};

}  // namespace fulmen::kernels

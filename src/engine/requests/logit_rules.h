// Turns a request's biases, bans and penalties into the adjustments that the sampler takes.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <vector>

#include "engine/kv_cache/sequence.h"
#include "kernels/params/sampling.h"

namespace fulmen::engine {

/// The bias that rules a token out.
inline constexpr float kBan = -std::numeric_limits<float>::infinity();

/// Sorted by token, and none comes twice.
using Adjustments = std::vector<kernels::TokenAdjustment>;

/// Counts one more of `token` as generated.
void count_token(std::int32_t token, Adjustments& counts);

class LogitRules {
 public:
  /// Biases the last of `tokens` whenever the text ends with the others.
  void add_bias(Tokens tokens, float bias);
  /// Bans each of `tokens` until so many have been generated.
  void ban_until(int generated, Tokens tokens);
  /// No run of so many tokens may come twice. 0 allows all.
  void ban_repeats(int ngram_size) { ngram_size_ = ngram_size; }
  /// For the repetition penalty.
  void mark_prompt(Tokens prompt);
  /// Call this once, after those.
  void finish();

  /// Whether `adjustments` reads the sequence's last token.
  [[nodiscard]] bool reads_last_token() const { return !after_token_.empty() || ngram_size_ > 0; }
  /// Whether a ban ends while up to `count` more tokens follow so many `generated` ones.
  [[nodiscard]] bool ends_ban(int generated, int count) const;
  /// For the sequence's next token. `counts` are those of its generated tokens.
  [[nodiscard]] Adjustments adjustments(const Sequence& sequence, const Adjustments& counts) const;

 private:
  struct SequenceBias {
    std::vector<std::int32_t> before;
    kernels::TokenAdjustment adjustment;
  };
  struct EarlyBan {
    int until;
    std::int32_t token;
  };

  void ban_repeated_ngrams(const Sequence& sequence, Adjustments& bans) const;

  Adjustments constant_;
  std::multimap<std::int32_t, SequenceBias> after_token_;  ///< By the last of `before`.
  std::vector<EarlyBan> early_bans_;
  int ngram_size_ = 0;
};

}  // namespace fulmen::engine

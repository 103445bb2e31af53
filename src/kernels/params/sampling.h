// The contract of the kernels that choose tokens from logits.
//
// A row's logits go through these steps, in the order of transformers:
// mask, bias, repetition penalty, frequency and presence penalties, temperature, top-k, top-p,
// min-p. Each filter keeps every token that ties with one it keeps. The draw is the first token, in
// order of id, at which the sum of the kept probabilities passes a uniform number.
//
// A row's result depends on that row alone.
#pragma once

#include <cstdint>

#include "kernels/philox.h"
#include "kernels/portable.h"
#include "kernels/sequence.h"

namespace fulmen::kernels {

/// The token of a row whose logits hold NaN or +inf, or leave nothing to choose.
inline constexpr std::int32_t kNoToken = -1;

/// What one token's past and bias do to its logit.
struct TokenAdjustment {
  std::int32_t token = 0;
  std::int32_t in_prompt = 0;
  std::int32_t times_generated = 0;
  float bias = 0;
};

/// How one row is sampled. Only 32-bit members, so that rows travel in an int32 tensor.
struct SamplingRow {
  /// A token to score, with no draw; or kNoToken.
  std::int32_t given = kNoToken;
  /// How many of the likeliest tokens to list. Below 0, not even the token's own log-probability is
  /// computed.
  std::int32_t top_logprobs = -1;
  /// 0 gives the log-probabilities of the logits as they came. Otherwise they are those that the
  /// token is drawn with, or at temperature 0 those of the logits after the penalties.
  std::int32_t scores_processed = 0;

  float temperature = 0;   ///< 0 takes the largest logit, and among equals the lowest id.
  std::int32_t top_k = 0;  ///< 0 or less keeps all.
  float top_p = 1;
  float min_p = 0;

  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  /// A run of the adjustments, in which no token comes twice.
  std::int32_t first_adjustment = 0;
  std::int32_t adjustments = 0;
  /// Which of the masks says what tokens may be chosen. Below 0, all may.
  std::int32_t mask = -1;
  /// The place in the history at which the row's token is kept, or negative.
  std::int32_t keep_at = -1;
  /// Two runs of the history, which the adjustments, if there are any, have yet to count as
  /// generated: the last step's tokens, and the drafts after them.
  std::int32_t uncounted_at = -1;
  std::int32_t uncounted = 1;
  std::int32_t drafts_at = -1;
  std::int32_t drafts = 0;

  /// These four name the random number.
  std::uint32_t seed_low = 0;
  std::uint32_t seed_high = 0;
  std::uint32_t stream = 0;
  std::uint32_t draw = 0;
};

/// Everything is contiguous, and there is at least one row and one token. Kernels ignore tokens,
/// adjustments, masks and places that are out of bounds.
struct SamplingParams {
  int rows = 0;
  int vocabulary = 0;
  float* logits = nullptr;  ///< [rows, vocabulary]. Overwritten.
  const SamplingRow* settings = nullptr;
  const TokenAdjustment* adjustments = nullptr;
  int adjustment_count = 0;
  const std::uint32_t* masks = nullptr;  ///< [mask_count, mask_words(vocabulary)]
  int mask_count = 0;
  /// Carries tokens from call to call, before the host knows them. No place that a call writes may
  /// be read by it.
  std::int32_t* history = nullptr;
  int history_size = 0;

  std::int32_t* tokens = nullptr;  ///< [rows]
  float* logprobs = nullptr;       ///< [rows]
  /// [rows, top_width], likeliest first. Only as many as a row asks for are written.
  std::int32_t* top_tokens = nullptr;
  float* top_logprobs = nullptr;
  int top_width = 0;  ///< At most `vocabulary`.
};

FULMEN_HOST_DEVICE int mask_words(int vocabulary) { return ceil_div(vocabulary, 32); }

FULMEN_HOST_DEVICE bool is_allowed(const std::uint32_t* mask, int token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

/// Null if the row has none.
FULMEN_HOST_DEVICE const std::uint32_t* mask_of(const SamplingParams& params,
                                                const SamplingRow& row) {
  if (row.mask < 0 || row.mask >= params.mask_count) return nullptr;
  return params.masks + std::int64_t{row.mask} * mask_words(params.vocabulary);
}

FULMEN_HOST_DEVICE Range adjustment_run(const SamplingParams& params, const SamplingRow& row) {
  const int first = clamped(row.first_adjustment, 0, params.adjustment_count);
  return {first, first + clamped(row.adjustments, 0, params.adjustment_count - first)};
}

/// A row's two runs of the history, as one list.
class Uncounted {
 public:
  static constexpr int kLongestRun = 128;
  static constexpr int kLongest = 2 * kLongestRun;

  FULMEN_HOST_DEVICE Uncounted(const SamplingParams& params, const SamplingRow& row)
      : params_(params) {
    if (adjustment_run(params, row).empty()) return;
    first_ = run(row.uncounted_at, row.uncounted);
    second_ = run(row.drafts_at, row.drafts);
  }

  [[nodiscard]] FULMEN_HOST_DEVICE int size() const { return first_.size() + second_.size(); }
  [[nodiscard]] FULMEN_HOST_DEVICE int operator[](int i) const {
    return params_
        .history[i < first_.size() ? first_.begin + i : second_.begin + i - first_.size()];
  }

  /// Adds the list's copies of the entry's token to its count, and sets their `is_counted`.
  FULMEN_HOST_DEVICE void count(TokenAdjustment& entry, bool* is_counted) const {
    for (int i = 0; i < size(); ++i) {
      if ((*this)[i] != entry.token) continue;
      ++entry.times_generated;
      is_counted[i] = true;
    }
  }

  /// The entry for a token that has none yet. It counts nothing, except at the first copy.
  [[nodiscard]] FULMEN_HOST_DEVICE TokenAdjustment new_entry(int index) const {
    TokenAdjustment entry{.token = (*this)[index]};
    if (entry.token < 0 || entry.token >= params_.vocabulary) return {};
    for (int i = 0; i < size(); ++i) {
      if ((*this)[i] != entry.token) continue;
      if (i < index) return {};
      ++entry.times_generated;
    }
    return entry;
  }

 private:
  [[nodiscard]] FULMEN_HOST_DEVICE Range run(int first, int count) const {
    if (first < 0 || first >= params_.history_size) return {};
    return {first, first + clamped(count, 0, min(int{kLongestRun}, params_.history_size - first))};
  }

  const SamplingParams& params_;
  Range first_, second_;
};

FULMEN_HOST_DEVICE void store_token(const SamplingParams& params, int row, int token) {
  params.tokens[row] = token;
  const int place = params.settings[row].keep_at;
  if (place >= 0 && place < params.history_size) params.history[place] = token;
}

FULMEN_HOST_DEVICE float adjusted_logit(float logit, const TokenAdjustment& token,
                                        const SamplingRow& row) {
  logit += token.bias;
  if (token.in_prompt != 0 || token.times_generated > 0) {
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
  }
  if (token.times_generated == 0) return logit;
  return logit - row.frequency_penalty * static_cast<float>(token.times_generated) -
         row.presence_penalty;
}

/// In [0, 1).
FULMEN_HOST_DEVICE double uniform_number(const SamplingRow& row) {
  return philox({row.draw, row.stream, 0, 0}, row.seed_low, row.seed_high).x * 0x1p-32;
}

}  // namespace fulmen::kernels

#include "engine/requests/logit_rules.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace fulmen::engine {
namespace {

using kernels::TokenAdjustment;

constexpr auto kToken = &TokenAdjustment::token;

/// Makes one entry of each run with the same token.
void join_equal(Adjustments& sorted) {
  std::size_t kept = 0;
  for (const TokenAdjustment& entry : sorted) {
    if (kept == 0 || sorted[kept - 1].token != entry.token) {
      sorted[kept++] = entry;
      continue;
    }
    TokenAdjustment& joined = sorted[kept - 1];
    joined.in_prompt |= entry.in_prompt;
    joined.times_generated += entry.times_generated;
    joined.bias += entry.bias;
  }
  sorted.resize(kept);
}

void sort_and_join(Adjustments& entries) {
  std::ranges::sort(entries, {}, kToken);
  join_equal(entries);
}

Adjustments sum_of(Adjustments one, const Adjustments& other) {
  if (other.empty()) return one;
  if (one.empty()) return other;
  Adjustments sum(one.size() + other.size());
  std::ranges::merge(one, other, sum.begin(), {}, kToken, kToken);
  join_equal(sum);
  return sum;
}

}  // namespace

void count_token(std::int32_t token, Adjustments& counts) {
  auto place = std::ranges::lower_bound(counts, token, {}, kToken);
  if (place == counts.end() || place->token != token)
    place = counts.insert(place, {.token = token});
  ++place->times_generated;
}

void LogitRules::add_bias(Tokens tokens, float bias) {
  const TokenAdjustment adjustment{.token = tokens.back(), .bias = bias};
  const Tokens before = tokens.first(tokens.size() - 1);
  if (before.empty()) return constant_.push_back(adjustment);
  after_token_.emplace(before.back(), SequenceBias{{before.begin(), before.end()}, adjustment});
}

void LogitRules::ban_until(int generated, Tokens tokens) {
  if (generated <= 0) return;
  for (const std::int32_t token : tokens) early_bans_.push_back({generated, token});
}

void LogitRules::mark_prompt(Tokens prompt) {
  for (const std::int32_t token : prompt) constant_.push_back({.token = token, .in_prompt = 1});
}

void LogitRules::finish() {
  sort_and_join(constant_);
  constant_.shrink_to_fit();
}

bool LogitRules::ends_ban(int generated, int count) const {
  return std::ranges::any_of(early_bans_, [&](const EarlyBan& ban) {
    return ban.until > generated && ban.until <= generated + count;
  });
}

Adjustments LogitRules::adjustments(const Sequence& sequence, const Adjustments& counts) const {
  Adjustments due;
  for (const auto& [until, token] : early_bans_) {
    if (std::ssize(sequence.generated) < until) due.push_back({.token = token, .bias = kBan});
  }
  if (reads_last_token()) {
    auto [entry, end] = after_token_.equal_range(sequence.token(sequence.size() - 1));
    for (; entry != end; ++entry) {
      if (sequence.ends_with(entry->second.before)) due.push_back(entry->second.adjustment);
    }
    ban_repeated_ngrams(sequence, due);
  }
  sort_and_join(due);
  return sum_of(sum_of(std::move(due), counts), constant_);
}

void LogitRules::ban_repeated_ngrams(const Sequence& sequence, Adjustments& bans) const {
  if (ngram_size_ == 0) return;
  const int size = sequence.size();
  for (int last = ngram_size_ - 1; last < size; ++last) {
    int back = 1;
    while (back < ngram_size_ && sequence.token(last - back) == sequence.token(size - back)) ++back;
    if (back == ngram_size_) bans.push_back({.token = sequence.token(last), .bias = kBan});
  }
}

}  // namespace fulmen::engine

// Follows a completion in and out of its reasoning, and ends that when its budget is spent.
#pragma once

#include <cstdint>
#include <optional>

#include "engine/kv_cache/sequence.h"
#include "fulmen/engine.h"

namespace fulmen::engine {

class Thinking {
 public:
  /// `rule` must outlive it.
  explicit Thinking(const ThinkingBudget& rule) : rule_(&rule), is_open_(rule.has_started) {}

  /// The sequence has a new token.
  void advance(const Sequence& sequence) {
    spent_ = is_open_ ? spent_ + 1 : 0;
    is_open_ = is_open_ ? !sequence.ends_with(rule_->end_token_ids)
                        : sequence.ends_with(rule_->start_token_ids);
  }

  /// Whether a token might be forced after up to `count` more.
  [[nodiscard]] bool may_force_after(int count) const {
    return (is_open_ ? spent_ + count : count - 1) >= rule_->tokens;
  }

  /// The next of the end's tokens, which the model may have begun by itself.
  [[nodiscard]] std::optional<std::int32_t> forced(const Sequence& sequence) const {
    if (!is_open_ || spent_ < rule_->tokens) return std::nullopt;
    const Tokens end = rule_->end_token_ids;
    std::size_t done = end.size() - 1;
    while (!sequence.ends_with(end.first(done))) --done;
    return end[done];
  }

 private:
  const ThinkingBudget* rule_;
  bool is_open_;
  int spent_ = 0;
};

}  // namespace fulmen::engine

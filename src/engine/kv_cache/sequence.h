// A sequence of tokens, as the scheduler and the cache see it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/kv_cache/prefix_tree.h"

namespace fulmen {
struct LoraAdapter;
}

namespace fulmen::engine {

using Tokens = std::span<const std::int32_t>;

/// What a running sequence has in the cache.
struct Allocation {
  struct Table {
    std::vector<std::int32_t> pages;  ///< From position 0.
    int first = 0;                    ///< Those before it lay behind the window, and are kNoPage.
  };

  /// Slots of recurrent state.
  struct State {
    int initial = kNoPage;       ///< What the last chunk reads. kNoPage stands for zeros.
    int final = kNoPage;         ///< What it writes: the state after `computed` tokens.
    int latest = kNoPage;        ///< A snapshot that its next one makes needless.
    std::array<int, 2> stops{};  ///< Chunks end here, to leave snapshots that stay.
    /// One for each round of drafts that is running, which takes a snapshot there. May be kNoPage.
    std::vector<int> spares = {};
  };

  std::vector<Table> tables;
  State state;
  /// The root, and then a node for each page of known tokens. Empty without prefix caching.
  std::vector<PrefixTree::Node*> path;
  int computed = 0;          ///< Tokens in the cache, with those of the step last scheduled.
  int drafted = 0;           ///< Those of them that a draft model has computed too.
  int draft_slot = kNoPage;  ///< Of that model's state after those, if it is recurrent.
  int ahead = 0;             ///< Drafts have pages up to this position.
};

struct Sequence {
  /// The owner sets these once. A request's sequences share the memory of the first two.
  Tokens prompt;
  std::string_view salt;  ///< Only sequences with equal salts share pages.
  int priority = 0;
  std::uint64_t arrival = 0;  ///< No two are equal.
  const LoraAdapter* adapter = nullptr;
  int longest = 0;  ///< The most tokens that it will have.

  /// It advances these after each step. The last token may be negative, which stands for one that
  /// is still being chosen.
  std::vector<std::int32_t> generated;
  /// The first position whose logits are still wanted. Only pages before it are reused.
  int first_wanted = 0;
  bool is_paused = false;
  /// Guesses at its next tokens, for the next step to verify. The cache never counts them, so what
  /// a rejected one has written is overwritten and never found. They too may be negative.
  std::vector<std::int32_t> drafts;

  /// The scheduler and the cache set the rest.
  Allocation allocation;
  int reused = -1;        ///< Tokens found in the cache when it was first admitted.
  int adapter_slot = -1;  ///< Negative until its adapter has one.
  bool may_borrow = true;
  bool has_borrowed = false;  ///< It has read pages that it found in the cache.

  [[nodiscard]] int size() const { return static_cast<int>(prompt.size() + generated.size()); }

  [[nodiscard]] std::int32_t token(int position) const {
    return position < std::ssize(prompt) ? prompt[position] : generated[position - prompt.size()];
  }

  [[nodiscard]] bool ends_with(Tokens tail) const {
    int position = size() - static_cast<int>(tail.size());
    return position >= 0 &&
           std::ranges::all_of(tail, [&](std::int32_t each) { return each == token(position++); });
  }
};

struct IsServedBefore {
  bool operator()(const Sequence* one, const Sequence* other) const {
    return std::pair(one->priority, one->arrival) < std::pair(other->priority, other->arrival);
  }
};

}  // namespace fulmen::engine

// Who holds each page of the key/value cache, and which pages can be reused for a prompt's prefix.
// Only page numbers are kept here.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace fulmen::engine {

using Tokens = std::span<const std::int32_t>;

/// Stands for all the tokens from a sequence's start to the end of one page. No number is used
/// twice, so a page that follows an evicted one can never be found after other tokens.
using PrefixId = std::uint64_t;
inline constexpr PrefixId kEmptyPrefix = 0;

/// A page is free, held by one or more sequences, or idle: held by none, but still findable.
class PagePool {
 public:
  struct Match {
    int page;
    PrefixId prefix;
  };

  explicit PagePool(int size) : size_(size) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int held() const { return held_; }
  [[nodiscard]] int available() const { return size_ - held_; }
  [[nodiscard]] bool is_held(int page) const { return pages_[page].holders > 0; }

  /// Takes a page that was used before, else a new one, else the one that has been idle longest, so
  /// that memory is touched only as it is needed. One must be available.
  int take();
  /// Adds a holder to a page that `find` gave.
  void share(int page);
  void release(int page);

  /// The page that holds `tokens` after the prefix `before`. Tokens are compared, not hashed.
  [[nodiscard]] std::optional<Match> find(PrefixId before, Tokens tokens) const;
  /// Makes a full, held page findable, unless an equal one is. Returns the prefix that it ends.
  PrefixId publish(int page, PrefixId before, Tokens tokens);

 private:
  /// The prefix before a page, and the page's own tokens.
  using Key = std::pair<PrefixId, std::vector<std::int32_t>>;
  using Index = std::map<Key, Match>;

  struct Page {
    int holders = 0;
    std::optional<Index::iterator> entry;
    std::list<int>::iterator idle_place;  ///< Valid while the page is idle.
  };

  int size_;
  int held_ = 0;
  PrefixId last_prefix_ = kEmptyPrefix;
  std::vector<Page> pages_;  ///< Those that have ever been taken.
  std::vector<int> free_;
  std::list<int> idle_;  ///< Oldest first.
  Index index_;
};

}  // namespace fulmen::engine

// Counts who holds each page, links pages into the prefix tree, and picks the next to be used. Only
// page numbers are kept here.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "engine/kv_cache/prefix_tree.h"

namespace fulmen::engine {

/// A page is free, held by one or more sequences, or idle: held by none, but still findable.
class PagePool {
 public:
  PagePool(int size, PrefixTree& tree) : size_(size), tree_(tree) {}

  [[nodiscard]] int held() const { return held_; }
  [[nodiscard]] int available() const { return size_ - held_; }
  [[nodiscard]] int holders(int page) const { return pages_[page].holders; }
  [[nodiscard]] bool is_findable(int page) const { return pages_[page].node != nullptr; }
  /// The arrival of the sequence that took it.
  [[nodiscard]] std::uint64_t author(int page) const { return pages_[page].author; }
  /// Whether a draft model has filled its layers of the page, which it does only when it is needed.
  [[nodiscard]] bool is_drafted(int page) const { return pages_[page].is_drafted; }
  void set_drafted(int page) { pages_[page].is_drafted = true; }

  /// Takes a page that was used before, else a new one, else the one that has been idle longest, so
  /// that memory is touched only as it is needed. One must be available.
  int take(std::uint64_t author, int table);
  /// Adds a holder to a page that is held or idle.
  void share(int page);
  void release(int page);

  /// Makes a held page findable at a held node, unless another of its table is.
  void publish(int page, PrefixTree::Node& node);
  /// The same, but an idle one gives way.
  void replace(int page, PrefixTree::Node& node);
  /// Makes a held or idle page unfindable.
  void withdraw(int page);

 private:
  struct Page {
    int holders = 0;
    int table = 0;
    std::uint64_t author = 0;
    bool is_drafted = false;
    PrefixTree::Node* node = nullptr;
    std::list<int>::iterator idle_place;  ///< Valid while the page is idle.
  };

  void unlink(Page& page);

  int size_;
  PrefixTree& tree_;
  int held_ = 0;
  std::vector<Page> pages_;  ///< Those that have ever been taken.
  std::vector<int> free_;
  std::list<int> idle_;  ///< Oldest first.
};

}  // namespace fulmen::engine

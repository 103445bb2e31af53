// Counts who holds each page, and picks the next to be used. Only page numbers are kept here.
#pragma once

#include <list>
#include <vector>

namespace fulmen::engine {

/// A page is free, held by one or more sequences, or idle: held by none, but kept for reuse.
class PagePool {
 public:
  explicit PagePool(int size) : size_(size) {}

  [[nodiscard]] int held() const { return held_; }
  [[nodiscard]] int available() const { return size_ - held_; }
  [[nodiscard]] bool is_held(int page) const { return pages_[page].holders > 0; }

  /// Takes a page that was used before, else a new one, else the one that has been idle longest, so
  /// that memory is touched only as it is needed. One must be available.
  int take();
  /// Adds a holder to a page that is held or idle.
  void share(int page);
  /// Without holders the page becomes idle if it `is_kept`, and otherwise free.
  void release(int page, bool is_kept);

 private:
  struct Page {
    int holders = 0;
    std::list<int>::iterator idle_place;  ///< Valid while the page is idle.
  };

  int size_;
  int held_ = 0;
  std::vector<Page> pages_;  ///< Those that have ever been taken.
  std::vector<int> free_;
  std::list<int> idle_;  ///< Oldest first.
};

}  // namespace fulmen::engine

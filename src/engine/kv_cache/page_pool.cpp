#include "engine/kv_cache/page_pool.h"

#include <iterator>

namespace fulmen::engine {

int PagePool::take() {
  int page = 0;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (std::ssize(pages_) < size_) {
    page = static_cast<int>(pages_.size());
    pages_.emplace_back();
  } else {
    page = idle_.front();
    idle_.pop_front();
  }
  pages_[page].holders = 1;
  ++held_;
  return page;
}

void PagePool::share(int page) {
  if (pages_[page].holders++ > 0) return;
  idle_.erase(pages_[page].idle_place);
  ++held_;
}

void PagePool::release(int page, bool is_kept) {
  Page& state = pages_[page];
  if (--state.holders > 0) return;
  --held_;
  if (is_kept) {
    state.idle_place = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

}  // namespace fulmen::engine

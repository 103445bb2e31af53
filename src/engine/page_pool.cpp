#include "engine/page_pool.h"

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
  Page& state = pages_[page];
  if (state.entry) index_.erase(*state.entry);
  state = {.holders = 1, .entry = std::nullopt, .idle_place = {}};
  ++held_;
  return page;
}

void PagePool::share(int page) {
  if (pages_[page].holders++ > 0) return;
  idle_.erase(pages_[page].idle_place);
  ++held_;
}

void PagePool::release(int page) {
  Page& state = pages_[page];
  if (--state.holders > 0) return;
  --held_;
  if (state.entry) {
    state.idle_place = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

std::optional<PagePool::Match> PagePool::find(PrefixId before, Tokens tokens) const {
  const auto entry = index_.find({before, {tokens.begin(), tokens.end()}});
  if (entry == index_.end()) return std::nullopt;
  return entry->second;
}

PrefixId PagePool::publish(int page, PrefixId before, Tokens tokens) {
  const auto [entry, is_new] =
      index_.try_emplace({before, {tokens.begin(), tokens.end()}}, Match{page, ++last_prefix_});
  if (is_new) pages_[page].entry = entry;
  return entry->second.prefix;
}

}  // namespace fulmen::engine

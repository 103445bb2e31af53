#include "engine/kv_cache/page_pool.h"

#include <iterator>
#include <utility>

namespace fulmen::engine {

int PagePool::take(std::uint64_t author, int table) {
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
  unlink(state);
  state.holders = 1;
  state.table = table;
  state.author = author;
  state.is_drafted = false;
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
  if (state.node != nullptr) {
    state.idle_place = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

void PagePool::publish(int page, PrefixTree::Node& node) {
  std::int32_t& entry = node.pages[pages_[page].table];
  if (entry != kNoPage) return;
  entry = page;
  pages_[page].node = &node;
  PrefixTree::hold(node);
}

void PagePool::replace(int page, PrefixTree::Node& node) {
  const int other = node.pages[pages_[page].table];
  if (other != kNoPage && holders(other) == 0) withdraw(other);
  publish(page, node);
}

void PagePool::withdraw(int page) {
  share(page);
  unlink(pages_[page]);
  release(page);
}

void PagePool::unlink(Page& page) {
  PrefixTree::Node* node = std::exchange(page.node, nullptr);
  if (node == nullptr) return;
  node->pages[page.table] = kNoPage;
  tree_.release(*node);
}

}  // namespace fulmen::engine

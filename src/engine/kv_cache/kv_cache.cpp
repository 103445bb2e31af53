#include "engine/kv_cache/kv_cache.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/params/rounds.h"

namespace fulmen::engine {
namespace {

/// A step's weights take about as long to read as this many tokens take to compute.
constexpr int kTokensWorthAStep = 256;

/// No logits are wanted of a sequence whose last step is running, but no chunk may be empty.
int reusable_tokens(const Sequence& sequence) {
  return sequence.may_borrow ? std::min(sequence.first_wanted, sequence.size() - 1) : 0;
}

/// How many of `lender`'s tokens `borrower` could reuse.
int common_tokens(const Sequence& lender, const Sequence& borrower) {
  if (lender.salt != borrower.salt) return 0;
  const int most = std::min(lender.size() - 1, reusable_tokens(borrower));
  int count = 0;
  while (count < most && lender.token(count) == borrower.token(count)) ++count;
  return count;
}

}  // namespace

KvCache::KvCache(CacheOptions options)
    : options_(std::move(options)),
      pool_(options_.pages * options_.layout.tables(), tree_),
      draft_slots_(options_.draft_slots, tree_) {
  if (options_.state_slots > 0) states_.emplace(options_.state_slots, options_.page_size, tree_);
}

bool KvCache::match_prefix(Sequence& sequence, const Sequence* next) {
  const int tables = options_.layout.tables();
  Allocation& own = sequence.allocation;
  own.tables.resize(tables);
  if (!options_.prefix_caching) return true;

  const std::vector<Node*> path =
      find_path(sequence, reusable_tokens(sequence) / options_.page_size);
  std::array<int, kMaxTables> after_gap{};
  int shared = 0;  // These three count pages.
  int matched = 0;
  int due = 0;
  for (int end = 1; end <= std::ssize(path); ++end) {
    bool is_whole = true;
    for (int table = 0; table < tables; ++table) {
      if (path[end - 1]->pages[table] == kNoPage) after_gap[table] = end;
      is_whole = is_whole && after_gap[table] <= first_page_seen(table, end * options_.page_size);
    }
    if (!is_whole) continue;
    shared = end;
    const int snapshot = path[end - 1]->pages[kStateTable];
    if (states_ && snapshot == kNoPage) continue;
    (states_ && states_->is_due(snapshot) ? due : matched) = end;
  }
  if (due > matched) return false;

  own.computed = matched * options_.page_size;
  own.path.push_back(&tree_.hold(nullptr, std::string(sequence.salt)));
  for (int index = 0; index < matched; ++index) {
    PrefixTree::hold(*own.path.emplace_back(path[index]));
  }
  for (int table = 0; table < tables; ++table) {
    auto& [pages, first] = own.tables[table];
    first = first_page_seen(table, own.computed);
    pages.assign(first, kNoPage);
    for (int index = first; index < matched; ++index) {
      pool_.share(pages.emplace_back(path[index]->pages[table]));
    }
  }
  if (!states_) return true;
  if (shared == matched && next != nullptr) {
    const int common = common_tokens(sequence, *next) / options_.page_size;
    if ((common - matched) * options_.page_size >= kTokensWorthAStep) shared = common;
  }
  states_->start(sequence, shared * options_.page_size);
  return true;
}

int KvCache::reserve(Sequence& sequence, int tokens) {
  Allocation& own = sequence.allocation;
  const int begin = own.computed;
  int end = states_ ? states_->chunk_end(sequence, begin + tokens) : begin + tokens;
  if (end == begin) return 0;
  if (pages_missing(sequence, end) > 0) {
    if (pages_missing(sequence, begin + 1) > pool_.available()) return 0;
    while (pages_missing(sequence, end) > pool_.available())
      end -= (end - 1) % options_.page_size + 1;
    for (int table = 0; table < options_.layout.tables(); ++table) {
      std::vector<std::int32_t>& pages = own.tables[table].pages;
      const int needed = pages_needed(sequence, table, end);
      while (std::ssize(pages) < needed) pages.push_back(pool_.take(sequence.arrival, table));
    }
  }
  own.computed = end;
  publish_known_pages(sequence);
  if (states_) states_->reserve(sequence);
  return end - begin;
}

void KvCache::commit(Sequence& sequence) {
  if (states_) {
    publish_known_pages(sequence);
    states_->commit(sequence);
  }
  give_up_unseen_pages(sequence);
}

void KvCache::give_up_unseen_pages(Sequence& sequence) {
  Allocation& own = sequence.allocation;
  for (int table = 0; table < options_.layout.tables(); ++table) {
    const int seen = first_page_seen(table, own.computed);
    for (int& index = own.tables[table].first; index < seen; ++index) {
      give_up_page(sequence, table, index, true);
    }
  }
}

void KvCache::release(Sequence& sequence) { give_up_all(sequence, true); }

void KvCache::discard(Sequence& sequence) {
  give_up_all(sequence, false);
  std::vector<std::pair<PagePool*, int>> own;  // Withdrawing one may delete nodes of the path.
  for (const Node* node : find_path(sequence, sequence.size() / options_.page_size)) {
    for (int table = 0; table <= kStateTable; ++table) {
      const int page = node->pages[table];
      if (page == kNoPage) continue;
      PagePool& pool = table == kStateTable && states_ ? states_->pool() : pool_;
      if (pool.author(page) == sequence.arrival) own.emplace_back(&pool, page);
    }
  }
  for (const auto& [pool, page] : own) pool->withdraw(page);
}

bool KvCache::reserve_ahead(Sequence& sequence, int end, int spare) {
  Allocation& own = sequence.allocation;
  const int needed = kernels::ceil_div(end, options_.page_size);
  int missing = 0;
  for (const auto& table : own.tables) {
    missing += std::max(needed - static_cast<int>(table.pages.size()), 0);
  }
  if (missing > 0 && missing + spare * options_.layout.tables() > pool_.available()) return false;
  for (int table = 0; table < options_.layout.tables(); ++table) {
    std::vector<std::int32_t>& pages = own.tables[table].pages;
    while (std::ssize(pages) < needed) pages.push_back(pool_.take(sequence.arrival, table));
  }
  own.ahead = std::max(own.ahead, end);
  return true;
}

void KvCache::open_round(Sequence& sequence, int begin, int end) {
  const bool may_fill_page = end / options_.page_size > begin / options_.page_size;
  if (states_) states_->open_round(sequence, options_.prefix_caching && may_fill_page);
}

void KvCache::close_round(Sequence& sequence, int begin, int accepted) {
  Allocation& own = sequence.allocation;
  if (own.tables.empty()) return;  // It has failed.
  own.computed = sequence.size() - 1;
  publish_known_pages(sequence);
  give_up_unseen_pages(sequence);
  if (!states_) return;
  // The device knows of no stop token, and may have gone on past one.
  const int tokens =
      kernels::KeptTokens(begin, accepted, sequence.longest, options_.page_size).in_full_pages;
  const bool has_snapshot = tokens > 0 && begin + tokens <= own.computed;
  states_->close_round(sequence, has_snapshot ? std::optional(begin + tokens) : std::nullopt);
}

/// A draft model's layers have no window, and so lie in the first tables.
int KvCache::find_drafted(Sequence& sequence) {
  Allocation& own = sequence.allocation;
  const auto is_drafted = [&](int index) {
    for (int table = 0; table < options_.layout.full_tables(); ++table) {
      if (!pool_.is_drafted(own.tables[table].pages[index])) return false;
    }
    return true;
  };
  for (int index = own.drafted / options_.page_size;
       index < own.computed / options_.page_size && is_drafted(index); ++index) {
    own.drafted = (index + 1) * options_.page_size;
  }
  return own.drafted;
}

void KvCache::set_drafted(Sequence& sequence, int tokens) {
  Allocation& own = sequence.allocation;
  for (int index = own.drafted / options_.page_size; index < tokens / options_.page_size; ++index) {
    for (int table = 0; table < options_.layout.full_tables(); ++table) {
      pool_.set_drafted(own.tables[table].pages[index]);
    }
  }
  own.drafted = std::max(own.drafted, tokens);
}

bool KvCache::take_draft_slot(Sequence& sequence) {
  int& slot = sequence.allocation.draft_slot;
  if (slot == kNoPage && draft_slots_.available() > 0)
    slot = draft_slots_.take(sequence.arrival, kStateTable);
  return slot != kNoPage;
}

int KvCache::first_page_seen(int table, int position) const {
  const int window = options_.layout.windows[table];
  return position < window ? 0 : (position - window + 1) / options_.page_size;
}

/// To compute the positions before `end`. A table starts with all the pages that it will keep, so
/// that a prompt which is admitted can be finished.
int KvCache::pages_needed(const Sequence& sequence, int table, int end) const {
  const std::int64_t kept = std::int64_t{options_.layout.windows[table]} + options_.page_size - 1;
  return kernels::ceil_div(static_cast<int>(std::clamp<std::int64_t>(kept, end, sequence.size())),
                           options_.page_size);
}

int KvCache::pages_missing(const Sequence& sequence, int end) const {
  int missing = 0;
  for (int table = 0; table < options_.layout.tables(); ++table) {
    const auto taken = static_cast<int>(sequence.allocation.tables[table].pages.size());
    missing += std::max(pages_needed(sequence, table, end) - taken, 0);
  }
  return missing;
}

std::string KvCache::edge_of(const Sequence& sequence, int index) const {
  std::string edge(options_.page_size * sizeof(std::int32_t), '\0');
  for (int i = 0; i < options_.page_size; ++i) {
    const std::int32_t token = sequence.token(index * options_.page_size + i);
    std::memcpy(&edge[i * sizeof(token)], &token, sizeof(token));
  }
  return edge;
}

std::vector<KvCache::Node*> KvCache::find_path(const Sequence& sequence, int pages) {
  std::vector<Node*> path;
  Node* node = tree_.find(nullptr, std::string(sequence.salt));
  for (int index = 0; index < pages && node != nullptr; ++index) {
    node = tree_.find(node, edge_of(sequence, index));
    if (node != nullptr) path.push_back(node);
  }
  return path;
}

void KvCache::publish_known_pages(Sequence& sequence) {
  if (!options_.prefix_caching) return;
  Allocation& own = sequence.allocation;
  const int known = own.computed - (sequence.token(own.computed - 1) < 0 ? 1 : 0);
  for (auto index = static_cast<int>(own.path.size()) - 1;
       (index + 1) * options_.page_size <= known; ++index) {
    Node& node = *own.path.emplace_back(&tree_.hold(own.path.back(), edge_of(sequence, index)));
    for (int table = 0; table < options_.layout.tables(); ++table) {
      const int page = own.tables[table].pages[index];
      if (page != kNoPage) pool_.publish(page, node);
    }
  }
}

/// A page that was filled while an equal one could be found takes that one's place, unless it is in
/// use. The other may have been evicted since, is due to be sooner, or is why this one was filled.
void KvCache::give_up_page(Sequence& sequence, int table, int index, bool republishes) {
  Allocation& own = sequence.allocation;
  const int page = std::exchange(own.tables[table].pages[index], kNoPage);
  if (republishes && index + 1 < std::ssize(own.path) && pool_.author(page) == sequence.arrival) {
    pool_.replace(page, *own.path[index + 1]);
  }
  pool_.release(page);
}

/// Last page first, so that a prefix is evicted from its end.
void KvCache::give_up_all(Sequence& sequence, bool republishes) {
  Allocation& own = sequence.allocation;
  if (own.tables.empty()) return;
  if (states_) states_->release(sequence);
  if (own.draft_slot != kNoPage) draft_slots_.release(own.draft_slot);
  // The first table has the widest window, and so the most pages.
  for (auto index = static_cast<int>(own.tables.front().pages.size()) - 1; index >= 0; --index) {
    for (int table = 0; table < options_.layout.tables(); ++table) {
      const std::vector<std::int32_t>& pages = own.tables[table].pages;
      if (index < std::ssize(pages) && pages[index] != kNoPage) {
        give_up_page(sequence, table, index, republishes);
      }
    }
  }
  for (Node* node : own.path) tree_.release(*node);
  own = {};
}

}  // namespace fulmen::engine

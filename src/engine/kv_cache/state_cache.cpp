#include "engine/kv_cache/state_cache.h"

#include <algorithm>
#include <utility>

namespace fulmen::engine {

void StateCache::start(Sequence& sequence, int shared) {
  Allocation& own = sequence.allocation;
  own.state.stops = {shared, (sequence.size() - 1) / page_size_ * page_size_};
  own.state.final = own.path.back()->pages[kStateTable];
  if (own.state.final != kNoPage) pool_.share(own.state.final);
}

int StateCache::chunk_end(const Sequence& sequence, int end) const {
  const Allocation& own = sequence.allocation;
  const bool has_own_slot = own.state.final != kNoPage && pool_.holders(own.state.final) == 1;
  if (!has_own_slot && pool_.available() == 0) return own.computed;
  for (const int stop : own.state.stops) {
    if (stop > own.computed) end = std::min(end, stop);
  }
  return end;
}

void StateCache::reserve(Sequence& sequence) {
  Allocation::State& state = sequence.allocation.state;
  const int slot = state.initial = state.final;
  if (slot == kNoPage || pool_.is_findable(slot) || pool_.holders(slot) > 1) {
    if (pool_.available() == 0) {  // The snapshot gives way, and is taken again.
      pool_.withdraw(slot);
      pool_.release(slot);
    }
    state.final = pool_.take(sequence.arrival, kStateTable);
    if (state.latest == state.final) state.latest = kNoPage;
  }
  is_due_[state.final] = true;
  leave_snapshot(sequence);
}

/// A chunk's last token may have become known only now.
void StateCache::commit(Sequence& sequence) {
  end_chunk(sequence.allocation.state);
  leave_snapshot(sequence);
}

void StateCache::release(Sequence& sequence) {
  Allocation::State& state = sequence.allocation.state;
  if (state.final == kNoPage) return;
  end_chunk(state);
  pool_.release(state.final);
}

void StateCache::leave_snapshot(Sequence& sequence) {
  Allocation& own = sequence.allocation;
  Allocation::State& state = own.state;
  const bool ends_path = (std::ssize(own.path) - 1) * page_size_ == own.computed;
  if (!ends_path || pool_.is_findable(state.final)) return;
  pool_.replace(state.final, *own.path.back());
  if (!pool_.is_findable(state.final)) return;

  const bool is_stop = std::ranges::count(state.stops, own.computed) > 0;
  const int earlier = std::exchange(state.latest, is_stop ? kNoPage : state.final);
  if (earlier != kNoPage && earlier != state.final && pool_.is_findable(earlier) &&
      pool_.author(earlier) == sequence.arrival) {
    pool_.withdraw(earlier);
  }
}

void StateCache::end_chunk(Allocation::State& state) {
  if (state.initial != kNoPage && state.initial != state.final) pool_.release(state.initial);
  state.initial = state.final;
  is_due_[state.final] = false;
}

}  // namespace fulmen::engine

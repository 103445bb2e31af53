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
    state.final = take(sequence);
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
  for (const int spare : state.spares) {
    if (spare != kNoPage) pool_.release(spare);
  }
}

void StateCache::open_round(Sequence& sequence, bool wants_spare) {
  Allocation::State& state = sequence.allocation.state;
  if (!state.spares.empty()) end_chunk(state);
  pool_.withdraw(state.final);
  state.spares.push_back(wants_spare && pool_.available() > 0 ? take(sequence) : kNoPage);
}

void StateCache::close_round(Sequence& sequence, std::optional<int> snapshot) {
  Allocation::State& state = sequence.allocation.state;
  end_chunk(state);
  const int spare = state.spares.front();
  state.spares.erase(state.spares.begin());
  if (spare == kNoPage) return;
  if (snapshot) publish(sequence, spare, *snapshot);
  pool_.release(spare);
}

int StateCache::take(Sequence& sequence) {
  const int slot = pool_.take(sequence.arrival, kStateTable);
  if (int& latest = sequence.allocation.state.latest; latest == slot) latest = kNoPage;
  return slot;
}

void StateCache::leave_snapshot(Sequence& sequence) {
  const Allocation& own = sequence.allocation;
  const bool ends_path = (std::ssize(own.path) - 1) * page_size_ == own.computed;
  if (ends_path && !pool_.is_findable(own.state.final))
    publish(sequence, own.state.final, own.computed);
}

void StateCache::publish(Sequence& sequence, int slot, int position) {
  Allocation::State& state = sequence.allocation.state;
  pool_.replace(slot, *sequence.allocation.path[position / page_size_]);
  if (!pool_.is_findable(slot)) return;

  const bool is_stop = std::ranges::count(state.stops, position) > 0;
  const int earlier = std::exchange(state.latest, is_stop ? kNoPage : slot);
  if (earlier != kNoPage && earlier != slot && pool_.is_findable(earlier) &&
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

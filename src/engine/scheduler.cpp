#include "engine/scheduler.h"

#include <algorithm>

namespace fulmen::engine {
namespace {

int tokens_left(const Sequence& sequence) { return sequence.size() - sequence.allocation.computed; }

}  // namespace

void Scheduler::add(Sequence& sequence) {
  if (sequence.adapter != nullptr) return slots_.add(sequence);
  waiting_.insert(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  const auto place = std::ranges::lower_bound(running_, &sequence, IsServedBefore());
  if (place != running_.end() && *place == &sequence) running_.erase(place);
  waiting_.erase(&sequence);
  slots_.remove(sequence);
  cache_.release(sequence);
}

std::vector<Chunk> Scheduler::schedule() {
  for (Sequence* sequence : slots_.admit()) waiting_.insert(sequence);
  for (Sequence* sequence : running_) cache_.commit(*sequence);
  std::vector<Chunk> step;
  step.reserve(running_.size());
  const bool decodes = std::ranges::any_of(
      running_, [](const Sequence* sequence) { return tokens_left(*sequence) <= 1; });
  int budget = decodes ? options_.max_tokens_beside_decodes : options_.max_tokens;
  // A prompt leaves a token for each running sequence after it, so it delays no one's decode.
  const auto budget_before = [&](int place) { return std::max(budget - (running() - place), 1); };
  bool admits = true;
  for (int place = 0; budget > 0; ++place) {
    int count = 0;
    if (Sequence* waiting = admits ? waiting_before(place) : nullptr) {
      count = admit(*waiting, place, budget_before(place));
      admits = count > 0;
    }
    if (place == running()) break;
    Sequence& sequence = *running_[place];
    if (count == 0) count = advance(sequence, budget_before(place + 1));
    if (place == running()) break;
    if (count == 0) continue;
    budget -= count;
    const int end = sequence.allocation.computed;
    step.push_back({&sequence, end - count, end});
  }
  return step;
}

bool Scheduler::is_full() {
  for (Sequence* sequence : slots_.admit()) waiting_.insert(sequence);
  return running() == options_.max_sequences &&
         (waiting_.empty() || (*waiting_.begin())->priority >= running_.back()->priority);
}

Sequence* Scheduler::waiting_before(int place) const {
  for (Sequence* sequence : waiting_) {
    if (place < running() && IsServedBefore()(running_[place], sequence)) break;
    if (!sequence->is_paused) return sequence;
  }
  return nullptr;
}

/// The prefix is looked up only now, so nothing that is evicted while a sequence waits can harm it.
int Scheduler::admit(Sequence& sequence, int place, int budget) {
  for (;; preempt_last()) {
    if (running() < options_.max_sequences) {
      const auto next = waiting_.upper_bound(&sequence);
      if (!cache_.match_prefix(sequence, next != waiting_.end() ? *next : nullptr)) return 0;
      const int found = sequence.allocation.computed;
      if (const int count = cache_.reserve(sequence, std::min(tokens_left(sequence), budget))) {
        if (sequence.reused < 0) sequence.reused = found;
        sequence.has_borrowed = sequence.has_borrowed || found > 0;
        waiting_.erase(&sequence);
        running_.insert(running_.begin() + place, &sequence);
        return count;
      }
      cache_.release(sequence);
    }
    if (place == running() || running_.back()->priority == sequence.priority) return 0;
  }
}

int Scheduler::advance(Sequence& sequence, int budget) {
  if (sequence.is_paused || tokens_left(sequence) == 0) return 0;
  for (;;) {
    if (const int count = cache_.reserve(sequence, std::min(tokens_left(sequence), budget))) {
      return count;
    }
    const bool is_last = running_.back() == &sequence;
    preempt_last();
    if (is_last) return 0;
  }
}

void Scheduler::preempt_last() {
  cache_.release(*running_.back());
  waiting_.insert(running_.back());
  running_.pop_back();
  ++preemptions_;
}

}  // namespace fulmen::engine

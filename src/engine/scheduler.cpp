#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>

#include "core/text.h"
#include "kernels/portable.h"

namespace fulmen::engine {

std::int64_t Scheduler::capacity() const {
  return std::int64_t{options_.pages} * options_.page_size;
}

void Scheduler::check_fits(std::int64_t tokens) const {
  if (tokens <= capacity()) return;
  refuse("the request needs ", tokens, " tokens in the key/value cache, which holds ", capacity(),
         "; shorten the prompt, lower max_tokens or enlarge the cache");
}

void Scheduler::add(Sequence& sequence) {
  check_fits(std::ssize(sequence.tokens));
  waiting_.push_back(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  if (std::erase(running_, &sequence) == 0) std::erase(waiting_, &sequence);
  release_pages(sequence);
}

std::vector<Chunk> Scheduler::schedule() {
  std::vector<Chunk> step;
  int budget = options_.max_tokens;
  // A prompt that outlasts the budget is the last to be admitted, so it delays no one's decode.
  for (int i = 0; i < running() && budget > 0; ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.computed == std::ssize(sequence.tokens)) continue;
    if (make_room(sequence)) step.push_back(advance(sequence, budget));
  }
  while (budget > 0 && running() < options_.max_sequences && !waiting_.empty() &&
         admit(*waiting_.front())) {
    running_.push_back(waiting_.front());
    waiting_.pop_front();
    step.push_back(advance(*running_.back(), budget));
  }
  return step;
}

int Scheduler::pages_for(const Sequence& sequence) const {
  return kernels::ceil_div(static_cast<int>(sequence.tokens.size()), options_.page_size);
}

Tokens Scheduler::page_tokens(const Sequence& sequence, int page) const {
  return Tokens(sequence.tokens).subspan(page * options_.page_size, options_.page_size);
}

std::vector<PagePool::Match> Scheduler::cached_prefix(const Sequence& sequence) const {
  std::vector<PagePool::Match> matches;
  // No logits are wanted of a sequence whose last step is running, but no chunk may be empty.
  const int reusable =
      std::min(sequence.first_wanted, static_cast<int>(sequence.tokens.size()) - 1);
  for (int page = 0; page < reusable / options_.page_size; ++page) {
    const PrefixId before = matches.empty() ? kEmptyPrefix : matches.back().prefix;
    const std::optional<PagePool::Match> match = pool_.find(before, page_tokens(sequence, page));
    if (!match) break;
    matches.push_back(*match);
  }
  return matches;
}

/// The prefix is looked up only now, so nothing that is evicted while a sequence waits can harm it.
bool Scheduler::admit(Sequence& sequence) {
  const std::vector<PagePool::Match> matches = cached_prefix(sequence);
  const auto already_held = std::ranges::count_if(
      matches, [this](const PagePool::Match& match) { return pool_.is_held(match.page); });
  if (pages_for(sequence) - already_held > pool_.available()) return false;

  for (const PagePool::Match& match : matches) {
    pool_.share(match.page);
    sequence.pages.push_back(match.page);
    sequence.prefix = match.prefix;
    ++sequence.published;
    sequence.computed += options_.page_size;
  }
  if (sequence.reused < 0) sequence.reused = sequence.computed;
  return make_room(sequence);
}

/// False if the sequence itself had to give way.
bool Scheduler::make_room(Sequence& sequence) {
  while (std::ssize(sequence.pages) < pages_for(sequence)) {
    if (pool_.available() > 0) {
      sequence.pages.push_back(pool_.take());
      continue;
    }
    const bool is_youngest = running_.back() == &sequence;
    preempt_youngest();
    if (is_youngest) return false;
  }
  return true;
}

void Scheduler::preempt_youngest() {
  release_pages(*running_.back());
  waiting_.push_front(running_.back());
  running_.pop_back();
  ++preemptions_;
}

/// Last page first, so that a prefix is evicted from its end.
void Scheduler::release_pages(Sequence& sequence) {
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pool_.release(sequence.pages.back());
  sequence.computed = sequence.published = 0;
  sequence.prefix = kEmptyPrefix;
}

Chunk Scheduler::advance(Sequence& sequence, int& budget) {
  const int begin = sequence.computed;
  const int count = std::min(static_cast<int>(sequence.tokens.size()) - begin, budget);
  budget -= count;
  sequence.computed += count;
  if (options_.prefix_caching) {
    const int known = sequence.computed - (sequence.tokens[sequence.computed - 1] < 0 ? 1 : 0);
    for (int& i = sequence.published; i < known / options_.page_size; ++i) {
      sequence.prefix = pool_.publish(sequence.pages[i], sequence.prefix, page_tokens(sequence, i));
    }
  }
  return {&sequence, begin, sequence.computed};
}

}  // namespace fulmen::engine

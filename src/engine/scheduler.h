// Decides which tokens each step computes, and in which pages their keys and values lie.
//
// Sequences are served in order of arrival. One is admitted when there are pages for all the tokens
// that it has. When a running one needs a page and none is left, the youngest gives up its pages
// and waits to be computed again. The oldest therefore always advances, and none starves.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "engine/page_pool.h"

namespace fulmen::engine {

struct Sequence {
  /// The owner sets these two, and advances them after each step. The last token may be negative,
  /// which stands for one that is still being chosen.
  std::vector<std::int32_t> tokens;
  /// The first position whose logits are still wanted. Only pages before it are reused.
  int first_wanted = 0;

  /// The scheduler sets the rest.
  std::vector<std::int32_t> pages;
  int computed = 0;                ///< Tokens in the cache, with those of the step last scheduled.
  int published = 0;               ///< The first pages, which the prefix cache has been told of.
  PrefixId prefix = kEmptyPrefix;  ///< Stands for those.
  int reused = -1;                 ///< Tokens found in the cache when it was first admitted.
};

/// Positions [begin, end) of a sequence.
struct Chunk {
  Sequence* sequence;
  int begin;
  int end;
};

struct SchedulerOptions {
  int pages = 0;
  int page_size = 0;
  int max_sequences = 0;  ///< Running at once.
  int max_tokens = 0;     ///< In one step.
  bool prefix_caching = true;
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options) : options_(options), pool_(options.pages) {}

  /// The most tokens that one sequence can have in the cache.
  [[nodiscard]] std::int64_t capacity() const;
  /// Throws if a sequence that needs so many tokens in the cache could never run.
  void check_fits(std::int64_t tokens) const;

  /// Queues a sequence, which must stay where it is until it is removed and never outgrow the pool.
  void add(Sequence& sequence);
  /// Forgets a sequence that has finished or been cancelled, and frees its pages.
  void remove(Sequence& sequence);

  /// The next step, which must then be run: later steps count on the pages that it fills. A chunk
  /// may read pages that an earlier chunk of the same step fills. Empty only if no sequence has a
  /// token left to compute.
  std::vector<Chunk> schedule();

  [[nodiscard]] const PagePool& pool() const { return pool_; }
  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] std::int64_t preemptions() const { return preemptions_; }

 private:
  [[nodiscard]] int pages_for(const Sequence& sequence) const;
  [[nodiscard]] Tokens page_tokens(const Sequence& sequence, int page) const;
  [[nodiscard]] std::vector<PagePool::Match> cached_prefix(const Sequence& sequence) const;

  bool admit(Sequence& sequence);
  bool make_room(Sequence& sequence);
  void preempt_youngest();
  void release_pages(Sequence& sequence);
  Chunk advance(Sequence& sequence, int& budget);

  SchedulerOptions options_;
  PagePool pool_;
  /// Both in order of arrival; every running sequence is older than every waiting one.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  std::int64_t preemptions_ = 0;
};

}  // namespace fulmen::engine

// Decides which tokens each step computes.
//
// Sequences are served by priority, the lowest first, and then in order of arrival. One is admitted
// when the cache has room for all the tokens that it has. When a running one needs a page and none
// is left, the last in that order gives up its pages and waits to be computed again; it does the
// same for a waiting one with a more urgent priority. The first therefore always advances.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "engine/kv_cache/kv_cache.h"
#include "engine/lora/slot_queue.h"
#include "engine/step.h"

namespace fulmen::engine {

struct SchedulerOptions {
  int max_sequences = 0;  ///< Running at once.
  int max_tokens = 0;     ///< In one step.
  int max_adapters = 0;
  int max_tokens_beside_decodes = max_tokens;
};

class Scheduler {
 public:
  Scheduler(KvCache& cache, const SchedulerOptions& options)
      : cache_(cache), options_(options), slots_(options.max_adapters) {}

  /// Queues a sequence, which must stay where it is until it is removed, and never outgrow the
  /// cache's capacity.
  void add(Sequence& sequence);
  /// Forgets a sequence, if it was added, and releases its pages.
  void remove(Sequence& sequence);

  /// The next step, which must then be run: later steps count on the pages that it fills. A chunk
  /// may read pages that an earlier chunk of the same step fills. Empty only if no sequence has a
  /// token left to compute, or paused ones hold the room.
  std::vector<Chunk> schedule();

  /// Whether no waiting sequence could start, however much room the cache has.
  [[nodiscard]] bool is_full();

  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] std::int64_t preemptions() const { return preemptions_; }

 private:
  /// The first waiting sequence, if it is served before the running one at `place`.
  [[nodiscard]] Sequence* waiting_before(int place) const;
  /// Both preempt what they must, and give the tokens that they could reserve, up to `budget`.
  int admit(Sequence& sequence, int place, int budget);
  int advance(Sequence& sequence, int budget);
  void preempt_last();

  KvCache& cache_;
  SchedulerOptions options_;
  SlotQueue slots_;
  std::vector<Sequence*> running_;  ///< In the order of service.
  std::set<Sequence*, IsServedBefore> waiting_;
  std::int64_t preemptions_ = 0;
};

}  // namespace fulmen::engine

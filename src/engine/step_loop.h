// The step loop: schedule, launch, collect, record. It holds the open completions.
//
// To run ahead, a step is launched before the one before it is collected. Its sequences then end in
// stand-ins for the tokens that are still being chosen, which the device replaces by itself. A
// sequence that turns out to have stopped has cost one token too many. A step with drafts can't be
// run ahead of, as its lengths are open, so the next is launched as soon as it has been recorded.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "engine/requests/completion.h"
#include "engine/runner/runner.h"
#include "engine/scheduler.h"
#include "engine/speculative/speculator.h"

namespace fulmen::engine {

/// Its owner guards it with one mutex, which `step` lets go of while the model runs.
class StepLoop {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// The first two must outlive it.
  StepLoop(const Setup& setup, Runner& runner, const EngineOptions& options);

  void add(const std::shared_ptr<const Request>& request, int completions);
  /// These are as in Engine.
  void cancel(RequestId request, std::optional<int> index);
  void allow(RequestId request, int index, Mask mask);
  void pause(RequestId request, int index);
  void reset_prefix_cache() { cache_.forget_prefixes(); }
  /// One call at a time. If it throws, the scheduler counts on pages that were never filled.
  std::vector<Update> step(Lock& lock);

  [[nodiscard]] std::size_t open_completions() const { return completions_.size() - ended_.size(); }
  [[nodiscard]] EngineStats stats() const;

 private:
  using Key = std::pair<RequestId, int>;

  /// What a step asks for one completion.
  struct Asked {
    Completion* completion;  ///< Null if it no longer wants the answers.
    kernels::Range positions;
  };
  struct Step {
    std::vector<Asked> asked;
    int tokens = 0;
    bool has_masks = false;  ///< Their next ones come after its updates.
    bool has_drafts = false;
    bool awaits_drafter = false;
  };

  static Key key_of(const Completion& completion, int after = 0) {
    return {completion.request().id, completion.index() + after};
  }

  static std::vector<Completion*> completions_of(const Step& step);
  Completion* find_masked(const Key& key);
  void start(const Key& first, bool scores_prompt);

  void launch(Lock& lock);
  bool expect_tokens(const Step& step);
  std::vector<Update> record(const Step& step, std::span<TokenLogprobs> answers);

  [[nodiscard]] bool waits_to_draft() const;
  void launch_drafter(Step& step, const DrafterWork& work, Lock& lock);
  void collect_drafts(Step& step, Lock& lock);
  void finish_round(const Step& step, Lock& lock);

  bool retry(Completion& completion, int position);
  void stop(Completion& completion);
  void drop_ended();

  const Setup& setup_;
  Runner& runner_;
  KvCache cache_;
  Scheduler scheduler_;
  std::optional<Speculator> speculator_;
  std::map<Key, Completion> completions_;
  std::set<Key> ended_;        ///< Finished or cancelled, but perhaps still being read by a launch.
  std::deque<Step> launched_;  ///< And not yet collected.
  std::int64_t launches_ = 0;
  bool is_launching_ = false;
  std::uint64_t arrivals_ = 0;
  EngineStats totals_;
};

}  // namespace fulmen::engine

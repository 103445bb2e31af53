// The step loop: schedule, launch, collect, record. It holds the open completions.
//
// To run ahead, a step is launched before the one before it is collected. Its sequences then end in
// stand-ins for the tokens that are still being chosen, which the device replaces by itself. A
// sequence that turns out to have stopped has cost one token too many.
//
// A round, which is a step with drafts, leaves its sequences' lengths open. So only another round
// of the same sequences can be launched behind it, and the scheduler waits until both have ended.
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
  void allow(RequestId request, int index, std::vector<Mask> masks);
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
    int first_draft = -1;  ///< Among the drafter's answers.
  };
  struct Step {
    std::vector<Asked> asked;
    bool has_masks = false;  ///< Their next ones come after its updates.
    bool is_round = false;
    bool awaits_drafter = false;
  };

  static Key key_of(const Completion& completion, int after = 0) {
    return {completion.request().id, completion.index() + after};
  }

  /// The last token of each of its completions that goes on.
  static std::vector<Chunk> next_chunks(const Step& step);
  Completion* find_masked(const Key& key);
  void start(const Key& first, bool scores_prompt);

  void launch(Lock& lock);
  void launch(std::span<Chunk> chunks, bool awaits_drafter, Lock& lock);
  void run_ahead(Lock& lock);
  bool expect_tokens(const Step& step);
  std::vector<Update> record(const Step& step, Answers answers,
                             std::span<const TokenLogprobs> drafted);

  /// Whether the scheduler would do nothing but go on with this many sequences.
  bool is_settled(std::size_t sequences);
  void follow_round(const Step& running, Lock& lock);
  /// Gives whether the drafter's answers are left to collect.
  bool propose(std::span<const Chunk> chunks, bool needs_drafts_known, Lock& lock);
  void propose_for_masks(const Step& step, std::span<Update> updates, Lock& lock);

  bool retry(Completion& completion, int position, bool had_drafts);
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
  bool is_launching_ = false;
  std::uint64_t arrivals_ = 0;
  EngineStats totals_;
};

}  // namespace fulmen::engine

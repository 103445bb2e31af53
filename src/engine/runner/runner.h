// Runs steps: lays their inputs out, moves them to the model's device, queues the model and the
// sampler, and brings the results back. Nothing else crosses between host and device.
//
// A step that wants more rows of logits than there is room for goes in several parts, of which only
// the first runs the model's body.
//
// With several ranks, the first sends each step's inputs to the others, and all do the same with
// them.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "engine/lora/slots.h"
#include "engine/runner/model_memory.h"
#include "engine/runner/shared_prefix.h"
#include "engine/runner/step_shapes.h"
#include "engine/setup.h"
#include "engine/step.h"
#include "fulmen/engine.h"
#include "kernels/params/sampling.h"
#include "runtime/memory.h"
#include "runtime/queue.h"

namespace fulmen::engine {

struct Answers {
  /// For each query. The token is kNoToken if there was none to choose.
  std::vector<TokenLogprobs> queries;
  /// For a step with drafts, the tokens that it has computed.
  std::vector<std::int32_t> tokens;
};

class Runner {
 public:
  /// `setup` must outlive it.
  Runner(const Setup& setup, bool uses_graphs);
  ~Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  /// Queues a step, and is done with its arguments. One earlier step may be uncollected. The token
  /// -1 - r stands for the one that its query r chooses, if it has at most forwarded_rows().
  void launch(std::span<const Chunk> chunks, std::span<const Query> queries);
  /// The same for the drafter, before the step that verifies its drafts.
  void launch(const DraftStep& step);
  [[nodiscard]] int forwarded_rows() const { return setup_.max_logit_rows; }

  /// Waits for the oldest step.
  Answers collect();

  /// On another rank than the first, runs that one's steps until its Runner ends, which gives
  /// false, or calls `interrupt_followers`.
  bool follow();
  /// Between these two, the ranks exchange something else. A fault there leaves them out of step.
  void interrupt_followers();
  void resume_followers() { is_out_of_step_ = false; }
  [[nodiscard]] bool is_out_of_step() const { return is_out_of_step_; }

  /// Frees the caches and the activations, and takes them again. No work may be queued.
  void release_memory() { memory_.release(); }
  void restore_memory() {
    memory_.allocate(setup_.memory, setup_.cache, setup_.info.pages, device_);
  }

 private:
  /// The host's side of a step.
  struct Slot {
    runtime::Tensor inputs, sampled, scores;
    StepShape shape;
    std::vector<int> top_counts;  ///< For each query of the last part, its top_logprobs.
    Answers results;
  };

  /// What the other ranks are told before a part's inputs. No tokens ends their `follow`.
  struct Announcement {
    StepShape shape;
    int is_first = 0;
    int is_interruption = 0;
  };

  [[nodiscard]] runtime::Queue::WorkKey key_of(const StepShape& shape) const;
  void prepare_graphs();
  [[nodiscard]] HistoryPlaces history_places() const;
  [[nodiscard]] bool looks_up_drafts() const;
  /// One whose earlier work is done.
  int next_mark();
  void reserve(runtime::Tensor& tensor, std::int64_t words, bool on_host);
  void queue_part(int mark, std::span<const Chunk> chunks, std::span<const Query> queries,
                  bool is_first);
  /// A part's inputs are written to what the first gives, and the second queues it.
  StepInputs stage(int mark, const StepShape& shape);
  void submit(int mark, std::span<const Query> queries, bool is_first);
  void move(const runtime::Tensor& from, const runtime::Tensor& to, std::int64_t words) const;
  void run_part(const Slot& slot, bool is_first);
  void compute(const StepShape& shape, bool is_first);
  void compute_drafts(const StepShape& shape);
  void finish_inputs(const StepShape& shape, const StepInputs& in) const;
  void accept_drafts(const StepShape& shape, const StepInputs& in) const;
  [[nodiscard]] layers::Batch batch_of(const StepShape& shape, const StepInputs& in,
                                       std::span<const PagedCache> caches) const;
  [[nodiscard]] layers::Pass pass_over(const layers::Batch& batch) const;
  /// For the queries from `first` on.
  void sample(const TensorView& logits, const StepShape& shape, const StepInputs& in, int first);
  void read_part(int mark);

  const Setup& setup_;
  Device device_;
  int vocabulary_;
  runtime::Queue& queue_;
  bool uses_graphs_;
  bool pads_;  ///< Without graphs too, so that they change no bit.
  StepShapes shapes_;
  Ranks* ranks_;
  bool is_out_of_step_ = false;  ///< While the ranks exchange something, and after that fails.
  ModelMemory memory_;
  LoraSlots lora_;
  PrefixSharing sharing_;
  runtime::Tensor inputs_, sampled_, history_, accepted_, scores_;
  bool turn_ = false;  ///< The model's steps take turns at two parts of the history.
  std::array<Slot, runtime::Queue::kMarks> slots_;
  std::int64_t launched_ = 0;
  std::deque<int> uncollected_;  ///< Their marks.
};

}  // namespace fulmen::engine

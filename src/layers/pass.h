// One run of a model over a batch.
//
// A pass only queues operations. It reads no tensor on the host, and cuts activations from an
// arena, so its launches and addresses depend on nothing but shapes, and a graph can replay them. A
// dry pass launches nothing: at the largest shapes, it measures the arena.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>

#include "core/views.h"
#include "distributed/collectives.h"
#include "fulmen/paged_attention.h"
#include "fulmen/weight.h"
#include "layers/lora.h"
#include "layers/rope.h"

namespace fulmen::layers {

/// One recurrent layer's StateSpec, with a slot for each sequence or snapshot as the first axis.
struct StatePools {
  TensorView convolution, memory;
  /// With a row for each token of a step with drafts: what ops::replay_states reads.
  TensorView projected = {}, convolved = {}, gates = {};
};

/// In a decode step, runs of sequences that start with the same pages. The first of each run stands
/// for all of it, and the others have no queries.
struct SharedPrefixes {
  TensorView cu_seqlens;  ///< [B + 1]
  TensorView lengths;     ///< [B]
  /// The caches without those pages.
  std::span<const PagedCache> rests;
};

/// Where a model copies its residual stream, for a drafter to read.
struct Taps {
  /// At the inputs of these layers, in rising order. The number of layers stands for the last one's
  /// output.
  std::span<const int> layers;
  TensorView states;  ///< [T, layers * hidden], in the model's dtype.
};

/// T new tokens of B sequences: int32, on the model's device.
struct Batch {
  TensorView tokens;     ///< [T]
  TensorView forwarded;  ///< [F]. The token -1 - j stands for the j-th of these.
  TensorView positions;  ///< [T]
  /// [B + 1]. Absent if each sequence has one token, which spares attention some planning.
  std::optional<TensorView> cu_seqlens;
  /// In the order in which they were declared.
  std::span<const PagedCache> caches;
  std::span<const RopeTables> ropes;
  std::span<const StatePools> states = {};
  /// [B]: where each sequence's state comes from and goes to, as in RecurrentStates.
  TensorView initial_slots = {};
  TensorView final_slots = {};
  std::optional<SharedPrefixes> prefixes = std::nullopt;
  std::optional<LoraBatch> lora = std::nullopt;
  std::optional<Taps> taps = std::nullopt;
  /// Recurrent layers then write no state, and keep their inputs.
  bool has_drafts = false;
};

struct PassOptions {
  DType dtype = DType::kFloat32;
  Device device;
  int ranks = 1;
  bool batch_invariant = false;
  /// Layers with FP8 weights get FP8 inputs.
  bool fp8_activations = false;
};

/// A layer's input, [T, C], and its rows in FP8 if they have been rounded already.
struct Input {
  TensorView values;
  std::optional<Weight> fp8 = std::nullopt;
};

/// This rank's term, [T, C], of a sum over the ranks.
struct Partial {
  TensorView values;
};

class Pass {
 public:
  /// A dry one, which needs no memory.
  Pass(const PassOptions& options, const Batch& batch);
  /// `arena` is a vector of bytes, and `collectives` is null for a single rank.
  Pass(const PassOptions& options, const Batch& batch, const TensorView& arena,
       const Context& context, distributed::Collectives* collectives);

  [[nodiscard]] const PassOptions& options() const { return options_; }
  [[nodiscard]] const Batch& batch() const { return batch_; }
  [[nodiscard]] std::int64_t tokens() const { return batch_.tokens.shape[0]; }
  /// A drafter goes on over the same positions, with other tokens and no adapters.
  void hand_to_drafter(const TensorView& tokens) {
    batch_.tokens = tokens;
    batch_.lora.reset();
  }

  /// Operations take [T, ...] with `cu_seqlens`, and otherwise [B, 1, ...].
  [[nodiscard]] TensorView batched(const TensorView& tokens) const {
    return batch_.cu_seqlens ? tokens : one_by_one(tokens);
  }

  /// Calls `queue(context)`, unless the pass is dry.
  template <typename Queue>
  void launch(const Queue& queue) const {
    if (!is_dry_) queue(*context_);
  }
  /// While it is dry, a pass goes to the same addresses, where an earlier one's results still lie.
  void set_dry(bool is_dry) { is_dry_ = is_dry; }

  TensorView allocate(DType dtype, std::initializer_list<std::int64_t> shape);
  /// [T, columns], in the model's dtype.
  TensorView activations(std::int64_t columns) {
    return allocate(options_.dtype, {tokens(), columns});
  }
  Partial partial(std::int64_t columns);
  /// Room for [T, columns] in FP8, with a scale for each row.
  Weight fp8_rows(std::int64_t columns);

  /// `release` frees all that was allocated since `mark` was called.
  [[nodiscard]] std::int64_t mark() const { return used_; }
  void release(std::int64_t mark) { used_ = mark; }
  [[nodiscard]] std::int64_t peak_bytes() const { return peak_; }

  /// Notes what an operation will borrow from its context, so that the engine leaves room for it.
  void count_workspace(std::int64_t bytes) { workspace_ = std::max(workspace_, bytes); }
  [[nodiscard]] std::int64_t workspace_bytes() const { return workspace_; }

  /// In place.
  TensorView all_reduce(const Partial& term);
  /// The result has the ranks as its first axis.
  TensorView all_gather(const TensorView& matrix);

 private:
  PassOptions options_;
  Batch batch_;
  TensorView arena_;
  const Context* context_ = nullptr;
  distributed::Collectives* collectives_ = nullptr;
  bool is_dry_ = true;
  std::int64_t used_ = 0;
  std::int64_t peak_ = 0;
  std::int64_t workspace_ = 0;
};

}  // namespace fulmen::layers

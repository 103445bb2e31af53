// The builds of the paged kernel, and its scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/common/paged_schedule.h"

namespace fulmen::kernels::sm90 {

struct PagedConfig {
  int head_dim = 0;
  int key_shift = 0;
  int stages = 0;      ///< Of keys, and as many of values.
  int raw_stages = 0;  ///< Of FP8 keys and values together.

  [[nodiscard]] constexpr int keys() const { return 1 << key_shift; }
  /// S, P and O, and 56 beside them. The loaders get the rest.
  [[nodiscard]] constexpr int consumer_registers() const {
    return lesser(greater(keys() * 3 / 4 + head_dim / 2 + 56, 192), 216);
  }
  /// Whether the room for FP8 blocks holds a tile's output in fp32.
  [[nodiscard]] constexpr bool folds_fit() const {
    return raw_stages * keys() >= cuda::kPagedTileRows * 4;
  }
};

/// A loader may be `raw_stages` blocks ahead of what it has widened. With more than 6 that could be
/// more pieces than the queue holds.
constexpr PagedConfig paged_config(int head_dim) {
  if (head_dim <= 64) return {head_dim, 7, 4, 6};
  if (head_dim <= 128) return {head_dim, 7, 2, 4};
  return {head_dim, 6, 2, head_dim == 192 ? 6 : 2};
}

/// [slot, kv_head, row]: the unnormalised output in fp32, followed by its RowWeights.
struct PartialResults {
  float* data = nullptr;
  int kv_heads = 0;
  int rows = 0;
  int columns = 0;  ///< The kernel's head dim.

  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t slot_floats() const {
    return std::int64_t{kv_heads} * rows * (columns + 4);
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float* at(int slot, int kv_head, int row) const {
    return data + slot * slot_floats() + (kv_head * rows + row) * (columns + 4);
  }
};

/// Offsets in bytes. The counter of whole tiles comes first.
struct PagedWorkspace {
  static constexpr std::size_t kTasks = 256;
  PartialResults layout;
  bool global_folds;
  std::size_t partials, folds, bytes;

  PagedWorkspace(const cuda::PagedPlan& plan, PagedConfig config, bool fp8)
      : layout{nullptr, plan.problem.kv_heads, plan.slot_rows, config.head_dim},
        global_folds(plan.invariant && (fp8 || !config.folds_fit())),
        partials(kTasks + round_up<std::size_t>(plan.shares * sizeof(cuda::MergeTask), 256)),
        folds(partials + round_up<std::size_t>(partial_bytes(plan), 256)),
        bytes(folds + (global_folds
                           ? sizeof(float) * plan.workers * cuda::kPagedTileRows * config.head_dim
                           : 0)) {}

 private:
  [[nodiscard]] std::size_t partial_bytes(const cuda::PagedPlan& plan) const {
    if (!plan.may_cut_tiles()) return 0;
    return sizeof(float) * plan.shares * plan.share_slots * layout.slot_floats();
  }
};

}  // namespace fulmen::kernels::sm90

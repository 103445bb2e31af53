// The builds of the unified kernel, and how a call is shared out among its blocks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/paged/workspace.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::sm90 {

struct PagedConfig {
  int key_dim = 0;
  int key_shift = 0;
  int stages = 0;      ///< Of keys and values together.
  int raw_stages = 0;  ///< The same for FP8 blocks. With none they are dequantised in place.
  int groups = 2;      ///< Consumer warpgroups.

  /// The warpgroups then have the same rows, and half of the output's columns each.
  [[nodiscard]] constexpr bool wide() const { return key_dim > kMaxHeadDim; }
  [[nodiscard]] constexpr int value_dim() const { return min(key_dim, int{kMaxWideHeadDim}); }
  [[nodiscard]] constexpr int group_columns() const { return wide() ? value_dim() / 2 : key_dim; }
  [[nodiscard]] constexpr int tile_rows() const { return wide() ? 64 : 64 * groups; }
  [[nodiscard]] constexpr int keys() const { return 1 << key_shift; }
  /// The rows of a page that one TMA instruction brings.
  [[nodiscard]] constexpr int box_rows() const { return min(keys() / 4, 16); }
  /// How many FP8 blocks a loader is ahead of what it has dequantised. With more than 5 that could
  /// be more work items than the queue holds, and in place the consumers must be left two blocks.
  [[nodiscard]] constexpr int raw_lead() const { return raw_stages > 0 ? raw_stages : stages - 2; }

  /// S, P and O, and 56 beside them. The loaders get the rest.
  [[nodiscard]] constexpr int consumer_registers() const {
    const int wanted = keys() * 3 / 4 + group_columns() / 2 + 56;
    return groups == 2 ? clamped(wanted, 192, 216) : min(wanted, 160);
  }
  [[nodiscard]] constexpr int loader_registers() const {
    return 512 / (groups + 1) / 8 * 8 * (groups + 1) - groups * consumer_registers();
  }
  /// Whether the room for FP8 blocks holds a tile's output in fp32.
  [[nodiscard]] constexpr bool merges_fit() const { return raw_stages * keys() >= tile_rows() * 4; }
};

constexpr PagedConfig paged_config(int head_dim) {
  if (head_dim <= 64)
    return {head_dim, /*key_shift=*/7, /*stages=*/8, /*raw_stages=*/5, /*groups=*/3};
  if (head_dim <= 128) return {head_dim, /*key_shift=*/7, /*stages=*/4, /*raw_stages=*/4};
  if (head_dim <= 192) return {head_dim, /*key_shift=*/6, /*stages=*/4, /*raw_stages=*/5};
  if (head_dim <= 256) return {head_dim, /*key_shift=*/6, /*stages=*/4, /*raw_stages=*/2};
  return {kMaxWideKeyDim, /*key_shift=*/5, /*stages=*/4};
}

/// What the host settles for the unified kernel.
struct UnifiedPlan {
  cuda::PagedPlan schedule;
  /// A small invariant call needs no schedule. It has so many blocks for each sequence and
  /// key/value head: one, or one for each of the table's splits. Otherwise 0.
  int direct_parts;
  cuda::PagedWorkspace workspace;
  /// For the invariant mode's merged outputs, where shared memory has no room. They come last.
  std::size_t merge_bytes = 0;

  /// It takes the sequences that have at least `least_rows` for each key/value head.
  UnifiedPlan(const PagedAttentionParams& params, PagedConfig config, int least_rows,
              int multiprocessors)
      : schedule(params, config.key_shift, multiprocessors,
                 {.tile = config.tile_rows(), .least = least_rows, .item_cost = 2}),
        direct_parts(direct_parts_of(schedule)),
        workspace(schedule, config.value_dim()) {
    if (schedule.invariant && (size_of(params.cache.k.dtype) == 1 || !config.merges_fit())) {
      merge_bytes = sizeof(float) * multiprocessors * config.tile_rows() * config.value_dim();
    }
  }

  [[nodiscard]] int blocks() const {
    if (direct_parts == 0) return schedule.workers;
    return sequence_count(schedule.problem) * schedule.kv_heads * direct_parts;
  }
  [[nodiscard]] bool merges() const { return direct_parts != 1 && schedule.may_cut_tiles(); }

 private:
  static int direct_parts_of(const cuda::PagedPlan& plan) {
    const std::int64_t heads = std::int64_t{sequence_count(plan.problem)} * plan.kv_heads;
    if (!plan.invariant || plan.may_have_whole_tiles() || heads > plan.workers) return 0;
    if (plan.share_slots == 1) return 1;
    return plan.tasks_by_sequence && heads * plan.share_slots <= plan.workers ? plan.share_slots
                                                                              : 0;
  }
};

}  // namespace fulmen::kernels::sm90

// The swap-AB kernel's shared memory.
#pragma once

#include "kernels/cuda/device/sm80/shared_tile.cuh"
#include "kernels/cuda/device/sm90/shared_tile.cuh"
#include "kernels/cuda/device/sm90/tile_queue.cuh"
#include "kernels/cuda/paged/call.cuh"
#include "kernels/cuda/paged/sm90/swap_ab/plan.h"

namespace fulmen::kernels::sm90 {

/// What belongs to one consumer warpgroup. Its rows of scores are the columns of its products, so
/// each thread has a quarter of them, and what is known of a row lies here instead of in registers.
template <typename Half, int kHeadDim, int kKeys, int kRows>
struct SwapAbRows {
  SharedTile<Half, kRows, kHeadDim> q;
  SharedTile<Half, kKeys, kRows> probs;

  float multipliers[kRows];  ///< From a product to a score in log2 units, or to tanh's argument.
  float references[kRows];   ///< In log2 units.
  float factors[kRows];      ///< For the output, when references rise and when it is stored.
  float folded[4][kRows];    ///< Each warp's maxima, or sums.
  Range seen[kRows];
  float slopes[kRows];
  void* targets[kRows];  ///< Null past the tile's end.
};

template <typename T, int kHeadDim, int kRows>
struct SwapAbShared {
  static constexpr SwapAbConfig kConfig{kHeadDim, sizeof(T) == 1, kRows};
  using Half = std::conditional_t<kConfig.fp8, __half, T>;
  static constexpr int kKeys = 1 << kConfig.key_shift();
  static constexpr int kStages = kConfig.stages();
  /// ldmatrix takes FP8 in pairs.
  using Block = sm80::SharedTile<Half, kKeys, kConfig.pitch() / 2>;
  using Group = SwapAbRows<Half, kHeadDim, kKeys, kConfig.group_rows()>;
  using Queue = TileQueue<cuda::WorkItem>;

  Group groups[kConfig.groups()];
  Block blocks[2][kStages];  ///< Keys, and values.
  Pipeline<kStages> pipelines[2];
  cuda::SplitKvScheduler scheduler;
  Queue queue;

  FULMEN_DEVICE void init_barriers() {
    constexpr int kWarps = 4 * kConfig.groups();
    queue.pipeline.init(1, arrivals_of(kWarps + 3));
    for (auto& pipeline : pipelines) pipeline.init(32, arrivals_of(kWarps));
  }

  /// The keys that a work item steps through. There are none if its queries see nothing.
  static FULMEN_DEVICE Range keys_of(const cuda::WorkItem& item) {
    const int end = item.keys.empty() ? 0 : item.blocks.end * kKeys;
    return {cuda::uniform(item.blocks.begin * kKeys), cuda::uniform(end)};
  }

  /// Calls visit(item) from a whole warp, for each of the block's work items.
  template <typename Visit>
  FULMEN_DEVICE void for_items(const Visit& visit) {
    for (Queue::Reader items(queue.pipeline);; items.release()) {
      const cuda::WorkItem& item = queue.wait(items);
      if (cuda::uniform(item.blocks.size()) == 0) return;
      visit(item);
    }
  }
};

}  // namespace fulmen::kernels::sm90

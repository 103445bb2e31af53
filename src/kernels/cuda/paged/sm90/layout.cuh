// What the paged kernel's warps share: its arguments and its shared memory.
#pragma once

#include "kernels/cuda/device/sm90/shared_tile.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"
#include "kernels/cuda/device/sm90/tile_queue.cuh"
#include "kernels/cuda/paged/call.cuh"
#include "kernels/cuda/paged/sm90/config.h"

namespace fulmen::kernels::sm90 {

using WorkQueue = TileQueue<cuda::WorkItem>;

/// A block's work in a call with no schedule.
struct DirectPlace {
  int sequence, kv_head, part;
};

struct PagedArguments {
  CUtensorMap k_map, v_map;
  cuda::PagedCall call;
  float4* merged;  ///< Where shared memory has no room for them.
  bool by_tma;
  bool values_in_keys;  ///< A key starts with its value, so one block serves as both.
  bool direct;
  Divisor direct_parts;

  /// Neighbouring blocks read the heads of the same pages.
  FULMEN_DEVICE DirectPlace direct_place() const {
    const int rest = static_cast<int>(blockIdx.x) / call.plan.kv_heads;
    return {rest / direct_parts, static_cast<int>(blockIdx.x) % call.plan.kv_heads,
            rest % direct_parts};
  }
};

template <typename T, int kHeadDim>
struct PagedShared {
  static constexpr PagedConfig kConfig = paged_config(kHeadDim);
  static constexpr int kWarps = 4 * kConfig.groups;
  using Block = SharedTile<T, kConfig.keys(), kConfig.key_dim>;

  SharedTile<T, kConfig.tile_rows(), kConfig.key_dim> q;
  Block blocks[kConfig.stages];  ///< Keys and values by turns.
  /// FP8 blocks before they are dequantised, as 16 bytes for each loading thread after another.
  /// Under a 16-bit cache it may hold the invariant mode's merged outputs instead.
  uint4 raw[max(kConfig.raw_stages * Block::kBytes / 32, 1)];

  cuda::SplitKvScheduler scheduler;
  WorkQueue queue;
  Pipeline<kConfig.stages> pipeline;

  FULMEN_DEVICE void init_barriers() {
    queue.pipeline.init(1, arrivals_of(kWarps + 4));
    pipeline.init(arrivals_of(4), arrivals_of(kWarps));
  }
};

}  // namespace fulmen::kernels::sm90

// What the paged kernel's warps share: its arguments and its shared memory.
#pragma once

#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/common/row_softmax.cuh"
#include "kernels/cuda/common/store_rows.cuh"
#include "kernels/cuda/sm90/gather.cuh"
#include "kernels/cuda/sm90/paged_workspace.h"
#include "kernels/cuda/sm90/shared_tile.cuh"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/cuda/sm90/tile_queue.cuh"

namespace fulmen::kernels::sm90 {

/// The rows of a page that one TMA instruction brings.
inline constexpr int kPageBoxRows = 16;

using PieceQueue = TileQueue<cuda::Piece>;

/// What both the kernel and the merge need to finish a row.
struct PagedResults {
  cuda::RowSink out;
  RowTensor lse;
  float scale;
  HeadScale k_scale, v_scale;
  PartialResults partials;
  cuda::MergeTask* tasks;

  FULMEN_DEVICE cuda::ScoreScale score_scale(int kv_head) const {
    return cuda::ScoreScale::of(__fmul_rn(scale, k_scale[kv_head]));
  }
};

/// A row of a tile, in q's shape.
struct TokenHead {
  int token, head;

  FULMEN_DEVICE static TokenHead of(const cuda::TileRows& rows, int row, int kv_head, int group) {
    return {rows.q_start + (rows.first + row) / group,
            kv_head * group + (rows.first + row) % group};
  }
};

struct PagedArguments {
  CUtensorMap k_map, v_map;
  cuda::PagedPlan plan;
  RowSource q, k, v;
  PagedResults results;
  int* counter;
  float4* folds;  ///< Where shared memory has no room for them.
  bool by_tma;
};

template <typename T, int kHeadDim>
struct PagedShared {
  static constexpr PagedConfig kConfig = paged_config(kHeadDim);
  static constexpr int kWarps = 8;
  using Block = SharedTile<T, kConfig.keys(), kHeadDim>;

  SharedTile<T, cuda::kPagedTileRows, kHeadDim> q;
  Block blocks[2][kConfig.stages];  ///< Keys, and values.
  /// FP8 blocks before they are widened, as 16 bytes for each loading thread after another. Under a
  /// 16-bit cache it may hold the invariant mode's folded outputs instead.
  uint4 raw[kConfig.raw_stages][Block::kBytes / 32 / kWarpgroup][kWarpgroup];

  cuda::PieceScheduler scheduler;
  PieceQueue queue;
  Pipeline<kConfig.stages> pipelines[2];

  FULMEN_DEVICE void init_barriers() {
    queue.pipeline.init(1, arrivals_of(kWarps + 4));
    pipelines[0].init(arrivals_of(4), arrivals_of(kWarps));
    pipelines[1].init(arrivals_of(4), arrivals_of(kWarps));
  }
};

}  // namespace fulmen::kernels::sm90

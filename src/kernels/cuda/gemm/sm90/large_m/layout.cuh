// What the large-M kernel's warps share: its arguments and its shared memory.
#pragma once

#include "kernels/cuda/device/sm90/tile_queue.cuh"
#include "kernels/cuda/gemm/group_tiles.cuh"
#include "kernels/cuda/gemm/sm90/k_tiles.cuh"
#include "kernels/cuda/gemm/sm90/large_m/partial_sums.cuh"
#include "kernels/cuda/gemm/sm90/large_m/split_k.h"

namespace fulmen::kernels::sm90 {

FULMEN_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
FULMEN_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

/// Without groups, `group` is the index in the batch, and `rows` go on to the matrix's end.
using cuda::GroupTile;

struct QueuedTile : GroupTile {
  int row_panels;  ///< How many of the consumer warpgroups multiply.
};

struct LargeMWork : QueuedTile {
  TilePart part;
  int matrix;   ///< The operands' index on TMA's batch axis.
  int first_k;  ///< Where K tile 0 starts. It may be negative with groups along K (operand.h).
};

struct LargeMArguments {
  OperandMap a, b;
  CUtensorMap out_map;
  GemmParams params;
  TileOrder order;
  SplitKSchedule schedule;
  PartialSums partial_sums;
  Divisor serial_splits;
  int* counter;         ///< From which blocks take the tiles of groups.
  int across;           ///< In tiles.
  bool has_scale_bias;  ///< Whether the epilogue has a bias, or scales that differ within the
                        ///< result.
  bool has_one_scale;   ///< If not, whether it has a scale at all.
  bool in_step;         ///< Whether a group's short tiles take as long as the others.
  bool is_plain;        ///< Whether the epilogue may take its short path.
  bool out_by_tma;
  bool out_in_pairs, c_in_pairs;
};

template <typename T, GemmTile kTile>
struct LargeMShared {
  static constexpr int kWarps = 4 * kTile.groups;
  static constexpr int kStages = kTile.stages;
  static constexpr int kPanels = kTile.columns / kPanelRows;

  struct Stage {
    KTiles<T, kPanelRows> left[kTile.groups];
    KTiles<T, kTile.columns> right;
  };

  Stage stages[kStages];
  SharedTile<__half, 16, kPanelRows> out[kWarps][kTile.buffers];
  /// The tile's scales and bias, with the columns in lane_order. With `has_one_scale`, each warp
  /// has a copy of the two scales instead.
  alignas(16) float column_scales[kTile.columns];
  alignas(16) float biases[kTile.columns];
  float row_scales[kTile.rows()];

  Pipeline<kStages> pipeline;
  Pipeline<1> scale_bias_pipeline;
  // Only with groups.
  TileQueue<QueuedTile> queue;
  Barrier tile_wanted;

  template <bool kGrouped>
  FULMEN_DEVICE void init_barriers(const LargeMArguments& arguments) {
    if constexpr (kGrouped) {
      queue.pipeline.init(1, 1 + arrivals_of(kWarps + (arguments.has_scale_bias ? 2 : 0)));
      tile_wanted.init(1);
    }
    pipeline.init(kGrouped ? 1 : 2, stage_releases(arguments.schedule.plan(), kWarps));
    scale_bias_pipeline.init(arrivals_of(2), arrivals_of(kWarps));
  }
};

}  // namespace fulmen::kernels::sm90

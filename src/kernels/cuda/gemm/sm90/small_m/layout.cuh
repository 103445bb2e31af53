// What the small-M kernel's warps share: its arguments, a block's work and its shared memory.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/group_tiles.cuh"
#include "kernels/cuda/gemm/sm90/k_tiles.cuh"

namespace fulmen::kernels::sm90 {

/// Two consumer warpgroups, and then a warp that loads.
inline constexpr int kSmallMThreads = 2 * kWarpgroup + 32;

struct SmallMArguments {
  OperandMap a, b;
  GemmParams params;
  TileOrder order;
  GemmPlan plan;
  Divisor splits;
  int across;  ///< In tiles.
  cuda::RowEpilogueOptions epilogue;
};

/// What b holds. Only a is of the kernel's type, unless it is kSame.
enum class Stored : std::uint8_t { kSame, kBytes, kFp4 };

struct SmallMWork {
  /// Without groups, `group` is the index in the batch.
  cuda::GroupTile tile;
  int split;
  Range k_tiles;

  /// For a whole warp.
  template <typename Shared>
  static FULMEN_DEVICE SmallMWork of(const SmallMArguments& arguments) {
    const int block = static_cast<int>(blockIdx.x);
    if (Shared::kDequantizes && arguments.params.is_grouped()) {
      cuda::pdl_wait();
      return {cuda::GroupTiles<Shared::kTokens>(arguments.params, arguments.across).at(block),
              0,
              {0, arguments.plan.k_tiles}};
    }
    const TileOrder::Place place = arguments.order.at(block / arguments.splits);
    const int split = block % arguments.splits;
    const int row = place.row * arguments.plan.tile_m;
    return {{place.batch,
             {row, row + min(arguments.plan.tile_m, arguments.params.m - row)},
             place.column},
            split,
            split_k_tiles(arguments.plan.k_tiles, split, arguments.splits)};
  }
};

/// Has room for up to kCapacity rows of a.
template <typename T, int kCapacity, Stored kStored>
struct SmallMShared {
  using Value = SumOf<T>;
  static constexpr int kTokens = kCapacity;
  static constexpr bool kDequantizes = kStored != Stored::kSame;
  /// A K tile's length in b's stored values, and along K.
  static constexpr int kElements = kDequantizes ? kKTileBytes : kKTileBytes / sizeof(T);
  static constexpr int kK = kStored == Stored::kFp4 ? 2 * kElements : kElements;

  struct Stage {
    KTiles<T, kPanelRows> weights[2];
    SharedTile<T, kTokens, kDequantizes ? kK : kKTileBytes / 2> tokens;
  };

  /// Blocks on a multiprocessor.
  static constexpr int kNeighbours = sizeof(Stage) <= 24 * 1024 ? 2 : 1;
  static constexpr int kStages = 224 * 1024 / kNeighbours / sizeof(Stage);

  union {
    Stage stages[kStages];
    Value sums[kTokens][kSmallMWeights + 4];  ///< Padded against bank conflicts.
  };
  Pipeline<kStages> pipeline;
};

}  // namespace fulmen::kernels::sm90

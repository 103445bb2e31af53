// What the small-M kernel's warps share: its arguments, a block's work and its shared memory.
#pragma once

#include "kernels/cuda/gemm/group_tiles.cuh"
#include "kernels/cuda/gemm/sm90/k_tiles.cuh"

namespace fulmen::kernels::sm90 {

/// Two consumer warpgroups, and then a warp that loads.
inline constexpr int kSmallMThreads = 2 * kWarpgroup + 32;

struct SmallMArguments {
  OperandMap a, b;
  WeightGemmParams params;
  TileOrder order;
  int across;   ///< In tiles.
  int k_tiles;  ///< Along the sum.
  Divisor splits;
  int early_k_tiles;  ///< How many of b a block asks L2 for while the kernel before still runs.
  bool out_in_fours;
};

/// What b holds. Only a is of the kernel's type, unless it is kSame.
enum class Stored : std::uint8_t { kSame, kBytes, kFp4 };

struct SmallMWork {
  /// Without groups, `group` is the index in the batch, and `rows` go on to the matrix's end.
  cuda::GroupTile tile;
  int split;
  Range k_tiles;

  /// For a whole warp.
  template <typename Shared>
  static FULMEN_DEVICE SmallMWork of(const SmallMArguments& arguments) {
    const int block = static_cast<int>(blockIdx.x);
    if (Shared::kDequantizes && arguments.params.ends.data != nullptr) {
      cudaGridDependencySynchronize();
      return {cuda::GroupTiles<Shared::kTokens>(arguments.params, arguments.across).at(block),
              0,
              {0, arguments.k_tiles}};
    }
    const TileOrder::Place place = arguments.order.at(block / arguments.splits);
    const int split = block % arguments.splits;
    return {{place.batch, {place.row * Shared::kTokens, arguments.params.m}, place.column},
            split,
            split_k_tiles(arguments.k_tiles, split, arguments.splits)};
  }
};

template <typename T, int kTileTokens, Stored kStored>
struct SmallMShared {
  using Value = SumOf<T>;
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kDequantizes = kStored != Stored::kSame;
  /// A K tile's depth in b's stored elements, and in elements.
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

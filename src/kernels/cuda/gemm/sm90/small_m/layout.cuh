// What the small-M kernel's warps share: its arguments, a block's work and its shared memory.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/group_tiles.cuh"
#include "kernels/cuda/gemm/sm90/k_tiles.cuh"

namespace fulmen::kernels::sm90 {

struct SmallMArguments {
  OperandMap a, b;
  GemmParams params;
  TileOrder order;
  GemmPlan plan;
  Divisor splits;
  int across;  ///< In tiles.
  cuda::RowEpilogueOptions epilogue;
};

/// What b holds. Only a is of the kernel's type, unless it is kSame. From kFp4 on, b has block
/// scales.
enum class Stored : std::uint8_t { kSame, kBytes, kFp4, kInt4, kInt8Groups };

FULMEN_HOST_DEVICE constexpr bool has_four_bits(Stored stored) {
  return stored == Stored::kFp4 || stored == Stored::kInt4;
}

struct SmallMWork {
  /// Without groups, `group` is the index in the batch.
  cuda::GroupTile tile;
  int split;
  Range k_tiles;

  /// For a whole warp.
  template <typename Shared>
  static FULMEN_DEVICE SmallMWork of(const SmallMArguments& arguments) {
    const int block = static_cast<int>(blockIdx.x) >> arguments.plan.paired();
    if (Shared::kDequantizes && arguments.params.is_grouped()) {
      cuda::pdl_wait();
      return {cuda::GroupTiles<Shared::kTokens>(arguments.params, arguments.across).at(block),
              0,
              {0, arguments.plan.k_tiles}};
    }
    const TileOrder::Place place =
        own_tile(arguments.plan, arguments.order.at(block / arguments.splits));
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
  /// Stages to a K tile. One of 4 bits is 256 elements deep, too much for many rows of a.
  static constexpr int kParts = has_four_bits(kStored) && kCapacity > 16 ? 2 : 1;
  static constexpr int kWeightBytes = kKTileBytes / kParts;
  /// A stage's length in b's stored values, and along K.
  static constexpr int kElements = kDequantizes ? kWeightBytes : kKTileBytes / sizeof(T);
  static constexpr int kK = has_four_bits(kStored) ? 2 * kElements : kElements;

  struct Stage {
    SharedTile<T, kPanelRows, kWeightBytes / 2> weights[2];
    SharedTile<T, kTokens, kDequantizes ? kK : kKTileBytes / 2> tokens;
  };

  static constexpr int kNeighbours = small_m_neighbours(sizeof(Stage));
  /// Two consumer warpgroups, and then the producer. Only a whole warpgroup can give up registers.
  static constexpr bool kTradesRegisters =
      kCapacity >= (kParts > 1 ? 192 : 128) &&
      (kStored == Stored::kBytes || kParts > 1 || std::is_same_v<T, __nv_fp8_e4m3>);
  static constexpr int kThreads = 2 * kWarpgroup + (kTradesRegisters ? kWarpgroup : 32);
  static constexpr int kStages = small_m_stages(sizeof(Stage));

  union {
    Stage stages[kStages];
    Value sums[kTokens][kSmallMWeights + 4];  ///< Padded against bank conflicts.
  };
  Pipeline<kStages> pipeline;
};

}  // namespace fulmen::kernels::sm90

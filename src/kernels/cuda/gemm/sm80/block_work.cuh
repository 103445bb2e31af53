// Which tile, and which part of K, a block of the mma.sync kernel computes.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/group_tiles.cuh"
#include "kernels/cuda/gemm/sm80/gemm.h"
#include "kernels/cuda/gemm/sm80/k_tile.cuh"

namespace fulmen::kernels::sm80 {

struct BlockWork {
  int slot;  ///< Where its partial sums go. Negative if it has all of K.
  /// With groups, its `batch` is the group, and its `row` means nothing.
  cuda::TileOrder::Place place;
  Range ks;       ///< All that the tile sums over.
  Range k_tiles;  ///< The block's, counted from the start of `ks`.
  /// A block with no tokens has nothing to do.
  KTileRows tokens, weights;

  /// For the whole block. It clears the rows that no group has.
  template <int kTileIndex>
  FULMEN_DEVICE void find(const GemmArguments& arguments, int k_tile_size) {
    constexpr GemmTile kTile = kGemmTiles[kTileIndex];
    const GemmParams& params = arguments.params;
    slot = static_cast<int>(blockIdx.x) - arguments.plan.whole_tiles;
    const int index = arguments.plan.whole_tiles + (slot < 0 ? slot : slot / arguments.splits);
    const int half = params.is_gated() ? kTile.weights / 2 : 0;
    place = arguments.order.at(index);
    tokens = {place.row * kTile.tokens, params.m - place.row * kTile.tokens};
    if (params.is_grouped() || params.is_k_grouped()) cuda::pdl_wait();
    if (params.is_grouped()) {
      const auto tile = cuda::GroupTiles<kTile.tokens>(params, arguments.across).at(index);
      const bool is_spare = tile.group == params.groups;
      if (is_spare && threadIdx.x < 32) cuda::clear_tile(params, tile, kTile.weights - half);
      place = {tile.group, 0, tile.column};
      tokens = {tile.rows.begin, is_spare ? 0 : tile.rows.size()};
    }
    ks = params.k_range(place.batch);
    k_tiles = slot < 0 ? Range{0, max(ceil_div(ks.size(), k_tile_size), 1)}
                       : cuda::split_k_tiles(arguments.plan.k_tiles, slot % arguments.splits,
                                             arguments.splits);
    const int first = place.column * (kTile.weights - half);
    weights = {first, params.out_columns() - first, half > 0 ? params.n / 2 - half : 0, half};
  }
};

}  // namespace fulmen::kernels::sm80

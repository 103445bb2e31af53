// The tiles that a block of the tiled product works through, as each of its roles sees them.
#pragma once

#include "kernels/cuda/sm90/gemm_layout.cuh"

namespace fulmen::kernels::sm90 {

/// Calls visit(tile) for each, in a whole warp or with kAlone in one thread. It waits for the
/// kernel before if kWaits, once it has worked out what it can.
template <bool kGrouped, bool kAlone, bool kWaits, typename T, GemmTile kTile, typename Visit>
FULMEN_DEVICE void for_each_tile(const TiledArguments& arguments, TiledShared<T, kTile>& shared,
                                 const Visit& visit) {
  if constexpr (kGrouped) {
    if (kWaits) cudaGridDependencySynchronize();
    for (Cursor cursor(shared.queue.pipeline);; cursor.advance()) {
      GroupTile tile = shared.queue.wait(cursor);
      if constexpr (kAlone) {
        cursor.empty().arrive();
      } else {
        tile.rows = {cuda::uniform(tile.rows.begin), cuda::uniform(tile.rows.end)};
        cursor.empty().arrive_as_warp();
      }
      if (tile.rows.empty()) return;
      visit(tile);
    }
  } else {
    TileOrder::Place place = arguments.order.at(block_index());
    if (kWaits) cudaGridDependencySynchronize();
    for (int index = block_index(); index < arguments.order.count(); index += block_count()) {
      if (!kAlone || index != block_index()) place = arguments.order.at(index);
      visit(GroupTile{place.batch, {place.row * kTile.rows(), arguments.params.m}, place.column});
    }
  }
}

/// A warp's whole job: announces the tiles of the groups, and clears the rows that no group has.
///
/// A group's last tiles are short, so blocks that took tiles in a fixed order would drift apart.
/// Taking each from a counter, as late as can be, starts those with the same weights together, and
/// L2 then serves all but the first.
template <typename T, GemmTile kTile>
FULMEN_DEVICE void schedule_groups(const TiledArguments& arguments, TiledShared<T, kTile>& shared) {
  const WeightProduct& params = arguments.params;
  cuda::GroupTiles<kTile.rows()> tiles(params, arguments.across);
  cudaGridDependencySynchronize();
  for (int taken = 0, step = 0;; ++taken) {
    const int index = cuda::lane_index() == 0 ? take_item(*params.counter, taken) : 0;
    const GroupTile tile = tiles.at(cuda::uniform(index));
    if (tile.group == params.groups) {
      cuda::clear_tile(params, tile, kTile.columns >> (params.activation == Activation::kSwiglu));
      continue;
    }
    if (cuda::lane_index() == 0) shared.queue.push(step, tile);
    __syncwarp();
    if (tile.rows.empty()) return;
    shared.tile_wanted.wait(step++ % 2);
  }
}

}  // namespace fulmen::kernels::sm90

// How a persistent block's scheduling thread tells its other warps what to work on.
#pragma once

#include "kernels/cuda/attention/tile_scheduler.h"
#include "kernels/cuda/device/sm90/barrier.cuh"

namespace fulmen::kernels::sm90 {

/// A ring of tile descriptions in shared memory. Readers keep a tile's slot for as long as they
/// need its fields, which spares them registers.
template <typename Tile>
struct TileQueue {
  static constexpr int kStages = 4;
  using Reader = Cursor<kStages>;

  Tile tiles[kStages];
  Pipeline<kStages> pipeline;

  FULMEN_DEVICE void push(int step, const Tile& tile) {
    const Reader cursor(pipeline, step);
    cursor.wait_empty();
    tiles[cursor.stage()] = tile;
    cursor.full().arrive();
  }

  FULMEN_DEVICE const Tile& wait(const Reader& cursor) const {
    cursor.wait_full();
    return at(cursor);
  }

  FULMEN_DEVICE const Tile& at(const Reader& cursor) const { return tiles[cursor.stage()]; }
};

/// Takes the block's next item from a counter. Its first needs no atomic.
FULMEN_DEVICE int take_item(int& counter, int step) {
  return static_cast<int>(step == 0 ? blockIdx.x : gridDim.x + atomicAdd(&counter, 1));
}

}  // namespace fulmen::kernels::sm90

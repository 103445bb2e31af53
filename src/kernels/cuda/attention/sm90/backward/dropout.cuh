// Dropout for the fused-dq backward kernel. Its consumers have no time to spare, so each
// warpgroup has a warp that draws a step's bits for it, and leaves them in shared memory. One warp
// for both can't keep up.
#pragma once

#include "kernels/cuda/attention/score_mod/dropout.cuh"
#include "kernels/cuda/attention/sm90/key_tiles.h"
#include "kernels/cuda/device/sm90/tile_queue.cuh"

namespace fulmen::kernels::sm90 {

/// One step of one warpgroup.
template <int kQueries>
class DrawnCells {
 public:
  using Dropped = cuda::DroppedScores<kQueries, true>;

  FULMEN_DEVICE void init_barriers() { pipeline_.init(arrivals_of(1), arrivals_of(kWarps)); }

  /// The drawing warp's whole job. `first` is the warpgroup's first key in a tile.
  FULMEN_DEVICE void draw_all(const DropoutPlan& dropout, TileQueue<KeyTile>& queue, int first) {
    Cursor cursor(pipeline_);
    for (TileQueue<KeyTile>::Reader tiles(queue.pipeline);; tiles.release()) {
      const KeyTile& tile = queue.wait(tiles);
      QuerySteps steps = tile.steps;
      if (steps.left == 0) return;
      DropoutStream stream = dropout.stream(tile.index, steps.head);
#pragma unroll 1
      for (; steps.left > 0; cursor.advance()) {
        cursor.wait_empty();
        draw(stream, dropout.threshold, steps.block * kQueries, tile.key + first);
        cursor.full().arrive_as_warp();
        steps.advance();
        if (steps.heads.size() > 1) stream = dropout.stream(tile.index, steps.head);
      }
    }
  }

  /// For a warp of the group, which has taken `taken` steps before. Only its parity matters.
  FULMEN_DEVICE Dropped take(int warp, int taken) {
    Cursor cursor(pipeline_, taken);
    cursor.wait_full();
    Dropped dropped;
#pragma unroll
    for (int word = 0; word < Dropped::kWords; ++word) {
      dropped.gather(word, [&](int lane) { return cells_[warp][word][lane]; });
    }
    cursor.release();
    return dropped;
  }

 private:
  static constexpr int kWarps = 4;

  FULMEN_DEVICE void draw(const DropoutStream& stream, const DropoutThreshold& threshold, int query,
                          int key) {
#pragma unroll 1
    for (int word = 0; word < Dropped::kWords; ++word) {
#pragma unroll 1
      for (int warp = 0; warp < kWarps; ++warp) {
        cells_[warp][word][cuda::lane_index()] =
            Dropped::own_cell(stream, threshold, query, key + 16 * warp, word);
      }
    }
  }

  std::uint32_t cells_[kWarps][Dropped::kWords][32];
  Pipeline<1> pipeline_;
};

}  // namespace fulmen::kernels::sm90

// Brings a bias to a plain build of the forward kernel by TMA, as if it were one more operand. The
// consumers then have no addresses to work out, and no edges to mind.
#pragma once

#include "kernels/cuda/attention/sm90/forward/config.h"
#include "kernels/cuda/attention/sm90/kv_block_iterator.cuh"

namespace fulmen::kernels::sm90 {

/// Whether a bias varies along each axis.
struct BiasAxes {
  bool sequences, heads;

  explicit BiasAxes(const ScoreTensor& bias)
      : sequences(bias.batch_stride != 0), heads(bias.head_stride != 0) {}
};

inline CUtensorMap bias_map(const AttentionProblem& problem, const ScoreTensor& bias, int keys) {
  const BiasAxes axes(bias);
  return make_tensor_map(
      {bias.data, bias.batch_stride, bias.query_stride, bias.head_stride, 1, bias.dtype},
      {axes.sequences ? problem.batch : 1, problem.q_rows, axes.heads ? problem.heads : 1,
       problem.k_rows},
      false, {kGroupRows, panel_columns(keys)});
}

/// Its blocks start at whole chunks of the bias. Sequences that share one are taken side by side.
FULMEN_DEVICE QueryTile biased_tile(const QueryWork& work, int step, TileShape shape,
                                    BiasAxes axes) {
  const AttentionProblem& problem = work.problem;
  QueryTile tile = work.whole_tile(step, shape);
  if (tile.blocks == 0) return tile;
  if (!axes.sequences && work.plan == nullptr) {
    const int number =
        batch_first(tile.index * problem.heads + tile.head, problem.batch, problem.heads);
    tile.index = tile.sequence.batch = number / problem.heads;
    tile.head = number % problem.heads;
  }
  return own_split(with_aligned_keys(tile, shape.keys, 8), shape.keys, work.dense.splits());
}

/// Lies in shared memory: a ring for each warpgroup.
template <typename T, ForwardConfig kConfig>
class BiasRing {
 public:
  /// The loader is one more reader of the queue.
  FULMEN_DEVICE void init_barriers(QueryQueue& queue) {
    queue.pipeline.init(1, arrivals_of(4 * kConfig.groups) + 3);
    for (auto& pipeline : pipelines_) pipeline.init(1, arrivals_of(4));
  }

  /// One thread's whole job: every block of every tile.
  FULMEN_DEVICE void load_all(QueryQueue& queue, const CUtensorMap& map, BiasAxes axes) {
    unsigned loaded = 0;
    for (QueryQueue::Reader tiles(queue.pipeline);; tiles.advance()) {
      const QueryTile& tile = queue.wait(tiles);
      int blocks = tile.blocks;
      if (blocks == 0) return;
      const MapPlace place{tile.row, axes.heads ? tile.head : 0, axes.sequences ? tile.index : 0};
      int key = tile.key / 8 * 8;  // A tile that sees nothing starts anywhere.
      tiles.empty().arrive();
#pragma unroll 1
      for (; blocks > 0; --blocks, ++loaded, key -= kConfig.keys) {
#pragma unroll 1
        for (int group = 0; group < kConfig.groups; ++group) {
          const Cursor ring(pipelines_[group], loaded);
          ring.wait_empty();
          ring.full().arrive_expecting(Block::kBytes);
          load_tile(blocks_[group][ring.stage()], map, place.below(group * kGroupRows), ring.full(),
                    Reuse::kNormal, 0, key);
        }
      }
    }
  }

  /// Gives a warp its rows of the block that follows those `done`.
  FULMEN_DEVICE void read(Operand<T, kConfig.keys>& bias, int warp, unsigned done) {
    const Cursor ring(pipelines_[warp / 4], done);
    ring.wait_full();
    blocks_[warp / 4][ring.stage()].read(warp % 4 * 16, bias);
  }

  /// Without the fence, TMA's next block can overtake reads that wait behind the tensor cores'.
  FULMEN_DEVICE void release(int warp, unsigned done) {
    fence_shared_for_async();
    Cursor(pipelines_[warp / 4], done).release();
  }

 private:
  using Block = SharedTile<T, kGroupRows, kConfig.keys>;

  Block blocks_[kConfig.groups][kConfig.bias_stages];
  Pipeline<kConfig.bias_stages> pipelines_[kConfig.groups];
};

}  // namespace fulmen::kernels::sm90

// What the kernels that hold queries and stream keys have in common: the forward pass, and dq.
#pragma once

#include "kernels/cuda/attention/masking.cuh"
#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/varlen_plan.h"
#include "kernels/cuda/device/sm90/tile_queue.cuh"
#include "kernels/cuda/device/sm90/tma.cuh"

namespace fulmen::kernels::sm90 {

using QueryQueue = TileQueue<QueryTile>;

/// A launch's tiles.
struct QueryWork {
  AttentionProblem problem;
  DenseQueryTiles dense;  ///< Used when there is no plan.
  cuda::Plan* plan = nullptr;
  int blocks = 0;

  /// Queues the making of a plan in `memory`, if the problem needs one. Planned tiles aren't split.
  QueryWork(const AttentionProblem& attention, TileShape shape, Pairing pairing, void* memory,
            const cuda::Launch& launch, int splits = 1, bool may_plan = true)
      : problem(attention) {
    if (cuda::needs_plan(problem)) {
      const cuda::Cut cut{cuda::Cut::Along::kQueries, shape.rows};
      if (may_plan) plan = cuda::make_plan(problem, cut, memory, launch);
      blocks = static_cast<int>(
          min<std::int64_t>(most_tiles(problem, cut) * problem.heads, launch.multiprocessors));
    } else {
      dense = {problem, shape, pairing, launch.multiprocessors, splits};
      blocks = dense.blocks();
    }
  }

  FULMEN_HOST_DEVICE int cluster() const { return dense.cluster(); }

  FULMEN_DEVICE QueryTile fetch(int step, TileShape shape) const {
    return own_split(whole_tile(step, shape), shape.keys, dense.splits());
  }

  FULMEN_DEVICE QueryTile whole_tile(int step, TileShape shape) const {
    if (plan == nullptr) return dense.at(static_cast<int>(blockIdx.x), step);
    const int item = take_item(plan->next, step);
    const int slot = item / problem.heads;
    if (slot >= plan->slots) return {};
    return planned_query_tile(problem, plan->table()[slot], item, shape);
  }

  static constexpr bool kPutsOff = false;
  FULMEN_DEVICE const cuda::MaskStep* list_of(const QueryTile&) const { return nullptr; }

  /// Where a group's rows are loaded from. One that lies before the sequence's start is sent past
  /// its end, where TMA reads zeros. So is a tile that sees no key, whose rows may hold anything.
  FULMEN_DEVICE MapPlace group_place(const QueryTile& tile, int group) const {
    const int row = tile.row + group * kGroupRows;
    const bool unused = row < 0 || tile.key == tile.sequence.k_len;
    return query_place(problem, tile.sequence, tile.head).below(unused ? tile.sequence.q_len : row);
  }

  FULMEN_DEVICE MapPlace block_place(const QueryTile& tile) const {
    return key_place(problem, tile.sequence, tile.head / (problem.heads / problem.kv_heads))
        .below(tile.key);
  }
};

/// Each warpgroup's rows of a tile's queries, or of their output gradients.
template <typename Tile, int kGroups, int kStages>
struct GroupBuffers {
  Tile tiles[kGroups][kStages];

  FULMEN_DEVICE void load(const QueryWork& work, const QueryTile& tile, int step,
                          const CUtensorMap& map, Pipeline<kStages> (&pipelines)[kGroups]) {
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      fill(Cursor(pipelines[group], step), tiles[group], map, work.group_place(tile, group),
           Reuse::kNone);
    }
  }
};

/// One thread's whole job: every block of keys, or of values, of every tile.
template <typename Work, typename Tile, int kStages>
FULMEN_DEVICE void load_key_blocks(const Work& work, QueryQueue& queue, const CUtensorMap& map,
                                   Tile (&buffers)[kStages], Pipeline<kStages>& pipeline) {
  const bool clustered = work.cluster() > 1;
  Cursor ring(pipeline);
  for (QueryQueue::Reader tiles(queue.pipeline);; tiles.advance()) {
    const QueryTile& tile = queue.wait(tiles);
    int blocks = tile.blocks;
    if (blocks == 0) break;
    const int put_off = Work::kPutsOff ? tile.put_off : 0;
    const MapPlace highest = work.block_place(tile);
    MapPlace place = highest.below(-put_off * Tile::kRows);
    const cuda::MaskStep* listed = work.list_of(tile);
    const int first_row = highest.row - tile.key;
    tiles.empty().arrive();

#pragma unroll 1
    for (; blocks > 0; --blocks, ring.advance(), place = place.below(-Tile::kRows)) {
      if (blocks == put_off) place = highest;
      if (listed != nullptr) place.row = first_row + listed++->first;
      ring.wait_empty();
      ring.full().arrive_expecting(Tile::kBytes);
      if (clustered) {
        load_tile_half(buffers[ring.stage()], map, place, cluster_rank(), ring.full(),
                       Reuse::kNormal);
      } else {
        load_tile(buffers[ring.stage()], map, place, ring.full(), Reuse::kNormal);
      }
    }
  }
  if (clustered) ring.drain();
}

/// A consumer warp's way down a tile's blocks of keys.
template <int kKeys>
class KvBlockIterator {
 public:
  /// Returns false when the tile ends the work.
  FULMEN_DEVICE bool open(const QueryTile& tile, int warp) {
    const int row = tile.row + warp / 4 * kGroupRows;
    const Range rows{row, min(row + kGroupRows, tile.sequence.q_len)};
    const Range any = tile.sequence.keys_seen_by_any(rows);
    const Range all = tile.sequence.keys_seen_by_all(rows);
    seen_by_any_ = {cuda::uniform(any.begin), cuda::uniform(row < 0 ? 0 : any.end)};
    seen_by_all_ = {cuda::uniform(all.begin), cuda::uniform(all.end)};
    key_ = cuda::uniform(tile.key);
    blocks_left_ = cuda::uniform(tile.blocks) - 1;
    return blocks_left_ >= 0;
  }

  FULMEN_DEVICE bool last() const { return blocks_left_ == 0; }

  FULMEN_DEVICE void advance() {
    key_ -= kKeys;
    --blocks_left_;
  }

  /// Whether any of the warpgroup's queries sees any key of the block.
  FULMEN_DEVICE bool seen() const {
    return key_ < seen_by_any_.end && key_ + kKeys > seen_by_any_.begin;
  }

  FULMEN_DEVICE bool masked() const {
    return key_ < seen_by_all_.begin || key_ + kKeys > seen_by_all_.end;
  }

  /// Sets the scores of hidden keys to -inf.
  FULMEN_DEVICE void mask(Accumulator<kKeys>& scores, const QueryTile& tile, int warp) const {
    cuda::hide_unseen_keys(scores, tile.sequence, tile.row + warp * 16, key_);
  }

 protected:
  int key_;  ///< The block's first.
  int blocks_left_;
  Range seen_by_any_, seen_by_all_;
};

/// Where a warp's rows of a tile lie in q's shape, with a head for each split.
FULMEN_DEVICE cuda::RowPlace warp_rows(const QueryTile& tile, int warp, int splits = 1) {
  const Sequence& sequence = tile.sequence;
  const int row = tile.row + warp * 16;
  return {sequence.batch, sequence.q_start + row, tile.head * splits + tile.split,
          row < 0 ? 0 : sequence.q_len - row};
}

}  // namespace fulmen::kernels::sm90

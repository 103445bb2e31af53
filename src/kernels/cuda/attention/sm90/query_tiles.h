// Cuts attention into tiles of queries, each with its blocks of keys: for the output, and for dq.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/combine.h"
#include "kernels/cuda/attention/score_mod/mask_blocks.h"
#include "kernels/cuda/attention/score_mod/score_class.h"
#include "kernels/cuda/attention/tile_scheduler.h"
#include "kernels/cuda/attention/workload.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::sm90 {

using cuda::ScoreClass;

/// The rows of one wgmma, and so of one warpgroup.
inline constexpr int kGroupRows = 64;

/// What the two blocks of a cluster are, when they share their loads of keys and values.
enum class Pairing : std::uint8_t {
  kNone,
  kHeads,  ///< The same rows of two heads in one group.
  kRows,   ///< Neighbouring tiles of one head.
};

struct TileShape {
  int rows = 0;
  int keys = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE constexpr cuda::StepCut cut() const {
    return {{cuda::Cut::Along::kQueries, rows}, keys};
  }
};

/// Sharing loads saves power, which the card turns into clock speed, but it ties two blocks to the
/// slower one's pace. Neighbouring tiles must also walk the same keys, or one works for nothing.
inline Pairing best_pairing(const AttentionProblem& problem, TileShape shape) {
  const int keys = cuda::Workload(problem).keys_per_query();
  if (keys >= 512 && problem.heads / problem.kv_heads % 2 == 0) return Pairing::kHeads;
  const bool even = ceil_div(problem.q_rows, shape.rows) % 2 == 0;
  return even && keys >= 32 * shape.rows ? Pairing::kRows : Pairing::kNone;
}

struct QueryTile {
  Sequence sequence;
  int head = 0;
  int row = 0;      ///< The first query. Negative when the sequence's first tile is short.
  int key = 0;      ///< Where the highest block starts; blocks are walked downwards.
  int blocks = 0;   ///< 0 ends the work.
  int index = 0;    ///< The sequence's, for sequence_at.
  int put_off = 0;  ///< So many of the highest blocks may come last instead of first.
  int split = 0;    ///< With split-KV, which run of the tile's blocks this is.
  int skipped = 0;  ///< The blocks above that run.
};

/// Tiles are counted back from the sequence's end, so that a short one is the cheapest under a
/// causal mask. Walking down from the diagonal makes the first block the masked one, and a first
/// block needs the slow softmax anyway. Queries that see nothing get one block past the keys' end.
FULMEN_HOST_DEVICE QueryTile query_tile(const Sequence& sequence, int head, int index,
                                        TileShape shape) {
  const int tiles = ceil_div(sequence.q_len, shape.rows);
  const int row = round_up(sequence.q_len, kGroupRows) - (tiles - index) * shape.rows;
  const Range keys =
      sequence.keys_seen_by_any({max(row, 0), min(row + shape.rows, sequence.q_len)});
  if (keys.empty()) return {sequence, head, row, sequence.k_len, 1};
  const int blocks = ceil_div(keys.size(), shape.keys);
  return {sequence, head, row, keys.begin + (blocks - 1) * shape.keys, blocks};
}

/// Moves a tile's blocks down to a multiple. The block that may then be needed on top doesn't
/// depend on the tile's rows, so both blocks of a cluster walk the same keys.
FULMEN_HOST_DEVICE QueryTile with_aligned_keys(QueryTile tile, int keys, int multiple) {
  if (tile.key % multiple == 0 || tile.key == tile.sequence.k_len) return tile;
  tile.key -= tile.key % multiple;
  if (tile.key + keys < tile.sequence.k_len) {
    tile.key += keys;
    ++tile.blocks;
  }
  return tile;
}

/// Cuts a tile down to the blocks of its split. With none, it sees no key.
FULMEN_HOST_DEVICE QueryTile own_split(QueryTile tile, int keys, int splits) {
  if (splits == 1 || tile.blocks == 0 || tile.key == tile.sequence.k_len) return tile;
  const Range blocks = cuda::split_of(tile.blocks, tile.split, splits);
  tile.skipped = blocks.begin;
  tile.key = blocks.empty() ? tile.sequence.k_len : tile.key - blocks.begin * keys;
  tile.blocks = max(blocks.size(), 1);
  return tile;
}

/// Whether alike sequences read the same bias. Taking them side by side then reads it from memory
/// only once.
FULMEN_HOST_DEVICE bool shares_bias(const AttentionProblem& problem,
                                    const ScoreModParams& mod_params) {
  return mod_params.bias.present() && mod_params.bias.batch_stride == 0 &&
         problem.q_offsets.data == nullptr;
}

/// Permutes the numbers sequence * heads + head so that sequences run fastest.
FULMEN_HOST_DEVICE int batch_first(int number, int batch, int heads) {
  return number % batch * heads + number / batch;
}

/// The tiles of a batch whose sequences are all alike.
class DenseQueryTiles {
 public:
  DenseQueryTiles() = default;
  DenseQueryTiles(const AttentionProblem& problem, TileShape shape, Pairing pairing,
                  int multiprocessors, int splits = 1)
      : sequence_(sequence_at(problem, 0)),
        span_{pairing == Pairing::kRows ? 2 * shape.rows : shape.rows, shape.keys},
        heads_(pairing == Pairing::kHeads ? problem.heads / 2 : problem.heads),
        splits_(splits),
        pairing_(pairing) {
    const int heads = problem.batch * splits * heads_;
    const int tiles = ceil_div(problem.q_rows, span_.rows);
    const int workers = min(heads * tiles, multiprocessors / cluster());
    const bool sloped = 4 * std::int64_t{query_tile(sequence_, 0, 0, span_).blocks} <
                        3 * std::int64_t{query_tile(sequence_, 0, tiles - 1, span_).blocks};
    schedule_ = {heads, tiles, workers, sloped,
                 cuda::cached_heads(problem, problem.k_rows / splits) * heads_ / problem.kv_heads};
    blocks_ = workers * cluster();
  }

  [[nodiscard]] FULMEN_HOST_DEVICE int cluster() const {
    return pairing_ == Pairing::kNone ? 1 : 2;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE bool pairs_rows() const { return pairing_ == Pairing::kRows; }
  [[nodiscard]] FULMEN_HOST_DEVICE int splits() const { return splits_; }
  /// The size of the grid.
  [[nodiscard]] int blocks() const { return blocks_; }

  [[nodiscard]] FULMEN_HOST_DEVICE QueryTile at(int block, int step) const {
    const int rank = block & (cluster() - 1);
    const cuda::Work work = schedule_.at(block >> (cluster() - 1), step);
    if (!work.exists()) return {};
    QueryTile tile = query_tile(sequence_, work.head % heads_, work.tile, span_);
    tile.index = work.head / heads_;
    if (splits_ > 1) tile.split = tile.index % splits_, tile.index /= splits_;
    tile.sequence.batch = tile.index;
    if (pairing_ == Pairing::kHeads) tile.head = 2 * tile.head + rank;
    if (pairing_ == Pairing::kRows) tile.row += rank * span_.rows / 2;
    return tile;
  }

 private:
  Sequence sequence_;
  TileShape span_;
  int heads_ = 1;
  int splits_ = 1;
  Pairing pairing_ = Pairing::kNone;
  cuda::StaticSchedule schedule_;
  int blocks_ = 0;
};

/// Item `item` of a plan's slots x heads.
FULMEN_HOST_DEVICE QueryTile planned_query_tile(const AttentionProblem& problem,
                                                const cuda::PlanSlot& slot, int item,
                                                TileShape shape) {
  const int section =
      cuda::section_kv_heads(problem, slot.sequence.k_len) * (problem.heads / problem.kv_heads);
  const cuda::Work work =
      cuda::planned_work(item - slot.first_slot * problem.heads,
                         ceil_div(slot.sequence.q_len, shape.rows), problem.heads, section);
  QueryTile tile = query_tile(slot.sequence, work.head, work.tile, shape);
  tile.index = slot.index;
  return tile;
}

}  // namespace fulmen::kernels::sm90

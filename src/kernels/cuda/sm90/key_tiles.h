// Cuts the backward pass into tiles of keys, each with its steps over blocks of queries.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/padded_rows.h"
#include "kernels/cuda/common/schedule.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::sm90 {

/// A walk over the blocks of queries that see a tile, with each block in every head of the group.
struct QuerySteps {
  int left = 0;  ///< Steps, this one included.
  int head = 0;
  int block = 0;  ///< Counted from the sequence's start.
  Range heads;
  int direction = 1;

  FULMEN_HOST_DEVICE void advance() {
    --left;
    if (++head != heads.end) return;
    head = heads.begin;
    block += direction;
  }
};

struct KeyTile {
  Sequence sequence;
  int key = 0;
  int kv_head = 0;
  int result_head = 0;    ///< kv_head * splits + split.
  int scratch_block = 0;  ///< Plus a step's block, its place in PaddedRows.
  bool idle = false;      ///< No query sees it: its one step works on zeros.
  QuerySteps steps;       ///< None ends the work.
};

/// The tiles of one launch. When they are too few to fill the GPU, as with one key/value head or
/// few keys, each tile's steps are cut into `splits` parts whose sums are added afterwards.
class KeyTiles {
 public:
  KeyTiles(const AttentionProblem& problem, const cuda::PaddedRows& rows, int keys, int splits)
      : problem_(problem), rows_(rows), keys_(keys), splits_(splits) {}

  [[nodiscard]] FULMEN_HOST_DEVICE const AttentionProblem& problem() const { return problem_; }
  [[nodiscard]] FULMEN_HOST_DEVICE int result_heads() const { return problem_.kv_heads * splits_; }

  /// For a batch whose sequences are all alike.
  [[nodiscard]] cuda::StaticSchedule dense_schedule(int workers) const {
    const Sequence sequence = sequence_at(problem_, 0);
    const int tiles = ceil_div(problem_.k_rows, keys_);
    const bool sloped = 4 * std::int64_t{blocks_seeing(sequence, (tiles - 1) * keys_).size()} <
                        3 * std::int64_t{blocks_seeing(sequence, 0).size()};
    return {problem_.batch * result_heads(), tiles, workers, sloped,
            cuda::cached_heads(problem_, problem_.q_rows) * problem_.kv_heads / problem_.heads};
  }

  [[nodiscard]] FULMEN_HOST_DEVICE KeyTile dense(cuda::Work work) const {
    if (!work.exists()) return {};
    const int index = work.head / result_heads();
    // The parts of a split tile must agree on their direction.
    return at(sequence_at(problem_, index), index,
              {work.head % result_heads(), work.tile, work.leads && splits_ == 1});
  }

  /// Item `item` of a plan's slots x result_heads.
  [[nodiscard]] FULMEN_HOST_DEVICE KeyTile planned(const cuda::PlanSlot& slot, int item) const {
    const int section = cuda::section_kv_heads(problem_, slot.sequence.q_len) * splits_;
    return at(slot.sequence, slot.index,
              cuda::planned_work(item - slot.first_slot * result_heads(),
                                 ceil_div(slot.sequence.k_len, keys_), result_heads(), section));
  }

 private:
  [[nodiscard]] FULMEN_HOST_DEVICE Range blocks_seeing(const Sequence& sequence, int key) const {
    const Range queries = sequence.queries_seeing_any({key, lesser(key + keys_, sequence.k_len)});
    if (queries.empty()) return {};
    return {queries.begin / rows_.block_rows(), ceil_div(queries.end, rows_.block_rows())};
  }

  /// Tiles count down from the last key, so that their cost rises under a causal mask. The
  /// first tile of a unit walks down from the last query to its diagonal, and the second up from
  /// its own. That keeps all workers at the same queries at the same time, so they share them in
  /// L2.
  [[nodiscard]] FULMEN_HOST_DEVICE KeyTile at(const Sequence& sequence, int index,
                                              cuda::Work work) const {
    KeyTile tile;
    tile.sequence = sequence;
    tile.key = (ceil_div(sequence.k_len, keys_) - 1 - work.tile) * keys_;
    tile.kv_head = work.head / splits_;
    tile.result_head = work.head;

    const Range blocks = blocks_seeing(sequence, tile.key);
    const int group = problem_.heads / problem_.kv_heads;
    const int steps = group * blocks.size();
    const int share = ceil_div(steps, splits_);
    const int first = work.head % splits_ * share;
    tile.idle = first >= steps;
    if (tile.idle) {
      const int past_end = ceil_div(sequence.q_len, rows_.block_rows());
      tile.scratch_block = rows_.idle_block() - past_end;
      tile.steps = {1, 0, past_end, {}};
    } else {
      tile.scratch_block = rows_.first_block(problem_, sequence, index);
      const Range heads{tile.kv_head * group, (tile.kv_head + 1) * group};
      const int block = work.leads ? blocks.end - 1 - first / group : blocks.begin + first / group;
      tile.steps = {lesser(share, steps - first), heads.begin + first % group, block, heads,
                    work.leads ? -1 : 1};
    }
    return tile;
  }

  AttentionProblem problem_;
  cuda::PaddedRows rows_;
  int keys_;
  int splits_;
};

}  // namespace fulmen::kernels::sm90

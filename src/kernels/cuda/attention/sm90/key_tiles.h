// Cuts the backward pass into tiles of keys, each with its steps over blocks of queries.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/cuda/attention/tile_scheduler.h"
#include "kernels/cuda/attention/tile_steps.h"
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

struct KeyPlace {
  Sequence sequence;
  int index = 0;  ///< The sequence's, for sequence_at.
  int key = 0;
  int kv_head = 0;
  int result_head = 0;    ///< kv_head * splits + split.
  int scratch_block = 0;  ///< Plus a step's block, its place in PaddedRows.
  bool idle = false;      ///< No query sees it: its one step works on zeros.
};

struct KeyTile : KeyPlace {
  QuerySteps steps;  ///< None ends the work.
};

/// Its steps go head by head, because a score modifier has terms of its own for each.
struct ModKeyTile : KeyPlace {
  cuda::TileSteps steps;
};

FULMEN_HOST_DEVICE int block_of(const QuerySteps& steps, int /*rows*/) { return steps.block; }
FULMEN_HOST_DEVICE int block_of(const cuda::Step& step, int rows) { return step.first / rows; }

/// The tiles of one launch. When they are too few to fill the GPU, as with one key/value head or
/// few keys, each tile's steps are cut into `splits` parts whose sums are added afterwards.
class KeyTiles {
 public:
  KeyTiles(const AttentionProblem& problem, const cuda::PaddedRows& rows, int keys, int splits)
      : problem_(problem), rows_(rows), keys_(keys), splits_(splits) {}

  [[nodiscard]] FULMEN_HOST_DEVICE const AttentionProblem& problem() const { return problem_; }
  [[nodiscard]] FULMEN_HOST_DEVICE int result_heads() const { return problem_.kv_heads * splits_; }
  [[nodiscard]] FULMEN_HOST_DEVICE cuda::StepCut cut() const {
    return {{cuda::Cut::Along::kKeys, keys_}, rows_.block_rows(), splits_};
  }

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

  [[nodiscard]] FULMEN_HOST_DEVICE ModKeyTile score_mod(const KeyTile& plain,
                                                        const cuda::StepLists& lists) const {
    if (plain.steps.left == 0) return {};
    ModKeyTile tile{plain, cuda::steps_up_queries(plain.sequence, plain.index, plain.key,
                                                  plain.kv_head, problem_.heads / problem_.kv_heads,
                                                  plain.result_head % splits_, cut(), lists)};
    if (tile.steps.left == 0) tile.steps = {{1, make_idle(tile) * rows_.block_rows()}};
    return tile;
  }

 private:
  /// Returns the block of its one step.
  FULMEN_HOST_DEVICE int make_idle(KeyPlace& tile) const {
    const int past_end = ceil_div(tile.sequence.q_len, rows_.block_rows());
    tile.idle = true;
    tile.scratch_block = rows_.idle_block() - past_end;
    return past_end;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE Range blocks_seeing(const Sequence& sequence, int key) const {
    const Range queries = sequence.queries_seeing_any({key, min(key + keys_, sequence.k_len)});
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
    tile.index = index;
    tile.key = (ceil_div(sequence.k_len, keys_) - 1 - work.tile) * keys_;
    tile.kv_head = work.head / splits_;
    tile.result_head = work.head;

    const Range blocks = blocks_seeing(sequence, tile.key);
    const int group = problem_.heads / problem_.kv_heads;
    const int steps = group * blocks.size();
    const int share = ceil_div(steps, splits_);
    const int first = work.head % splits_ * share;
    if (first >= steps) {
      tile.steps = {1, 0, make_idle(tile), {}};
    } else {
      tile.scratch_block = rows_.first_block(problem_, sequence, index);
      const Range heads{tile.kv_head * group, (tile.kv_head + 1) * group};
      const int block = work.leads ? blocks.end - 1 - first / group : blocks.begin + first / group;
      tile.steps = {min(share, steps - first), heads.begin + first % group, block, heads,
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

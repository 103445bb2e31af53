// kv_block_iterator.cuh for calls with a score modifier.
#pragma once

#include <climits>

#include "kernels/cuda/attention/score_mod/single_mod.cuh"
#include "kernels/cuda/attention/sm90/kv_block_iterator.cuh"
#include "kernels/cuda/attention/tile_steps.h"

namespace fulmen::kernels::sm90 {

/// For a score modifier that loads nothing.
struct ArithmeticQueryWork : QueryWork {
  ScoreModParams mod_params;

  static constexpr bool kPutsOff = true;

  FULMEN_DEVICE QueryTile fetch(int step, TileShape shape) const {
    QueryTile tile = whole_tile(step, shape);
    if (mod_params.dropout.active())
      tile = with_aligned_keys(tile, shape.keys, DropoutStream::kSquare);
    tile = own_split(tile, shape.keys, dense.splits());
    if (mod_params.alibi_slopes.present() && tile.blocks > 1) {
      // Starting at the diagonal, where ALiBi's scores peak, spares the softmax new references.
      const int end = tile.row + (dense.pairs_rows() ? 2 - cluster_rank() : 1) * shape.rows;
      const int last =
          AlibiOrigin::at(first_position(problem, tile.sequence, tile.index)).near + end;
      tile.put_off = clamped((tile.key - last) / shape.keys, 0, tile.blocks - 1);
    }
    return tile;
  }
};

/// Under a mask, tiles start at multiples of their height, and those that aren't packed are dealt
/// from a counter, head by head. Blocks are never paired.
struct ModQueryWork : QueryWork {
  ScoreModParams mod_params;
  cuda::StepLists lists;

  /// Queues the making of a plan and lists, as needed, in `memory`.
  ModQueryWork(const AttentionProblem& attention, const ScoreModParams& mod, TileShape shape,
               void* memory, const cuda::Launch& launch, int splits)
      : QueryWork(attention, shape, Pairing::kNone, memory, launch, splits,
                  cuda::may_plan(attention, mod)),
        mod_params(mod),
        lists(cuda::make_step_lists(attention, mod, shape.cut(), memory, launch)) {}

  FULMEN_HOST_DEVICE int cluster() const { return 1; }

  FULMEN_DEVICE QueryTile fetch(int step, TileShape shape) const {
    QueryTile tile =
        lists.present() && plan == nullptr ? dealt(step, shape) : whole_tile(step, shape);
    if (tile.blocks == 0) return tile;
    if (lists.present()) tile.row = round_up(tile.row, shape.rows);
    if (!lists.present() && shares_bias(problem, mod_params)) {
      const int number =
          batch_first(tile.index * problem.heads + tile.head, problem.batch, problem.heads);
      tile.index = tile.sequence.batch = number / problem.heads;
      tile.head = number % problem.heads;
    }
    const cuda::TileSteps steps =
        cuda::steps_down_keys(tile.sequence, tile.index, tile.row, tile.head, shape.cut(), lists);
    tile.key = steps.left > 0 ? steps.first : tile.sequence.k_len;
    tile.blocks = max(steps.left, 1);
    tile = own_split(tile, shape.keys, dense.splits());
    if (const cuda::MaskStep* listed = list_of(tile)) tile.key = listed->first;
    return tile;
  }

  /// The tile's steps, if they are listed.
  FULMEN_DEVICE const cuda::MaskStep* list_of(const QueryTile& tile) const {
    if (!lists.present() || tile.key == tile.sequence.k_len) return nullptr;
    return lists.at(tile.index, tile.head, tile.row / lists.tile_rows).steps + tile.skipped;
  }

 private:
  FULMEN_DEVICE QueryTile dealt(int step, TileShape shape) const {
    const int tiles = ceil_div(problem.q_rows, shape.rows);
    const int item = take_item(*lists.counter, step);
    const int run = item / tiles / problem.heads;
    const int index = run / dense.splits();
    if (index >= problem.batch) return {};
    return {.sequence = sequence_at(problem, index),
            .head = item / tiles % problem.heads,
            .row = (tiles - 1 - item % tiles) * shape.rows,
            .blocks = 1,
            .index = index,
            .split = run % dense.splits()};
  }
};

/// Queues the making of what orders the work in `memory`.
template <ScoreClass kClass>
auto query_work(const AttentionProblem& problem, const ScoreModParams& mod_params, TileShape shape,
                Pairing pairing, void* memory, const cuda::Launch& launch, int splits = 1) {
  if constexpr (has_loads(kClass)) {
    return ModQueryWork(problem, mod_params, shape, memory, launch, splits);
  } else if constexpr (has_score_mod(kClass)) {
    return ArithmeticQueryWork{{problem, shape, pairing, memory, launch, splits}, mod_params};
  } else {
    return QueryWork(problem, shape, pairing, memory, launch, splits);
  }
}

template <ScoreClass kClass>
using QueryWorkFor = decltype(query_work<kClass>({}, {}, {}, {}, nullptr, {}));

/// A KvBlockIterator that keeps the warp's score modifier in step.
template <int kKeys, ScoreClass kClass>
class ModKvBlockIterator : public KvBlockIterator<kKeys> {
 public:
  using Mod = cuda::ScoreMod<kKeys, false, kClass>;

  FULMEN_DEVICE bool open(const QueryWorkFor<kClass>& work, const QueryTile& tile, int warp,
                          Mod& mod) {
    if (!KvBlockIterator<kKeys>::open(tile, warp)) return false;
    query_ = cuda::uniform(tile.row + 16 * warp);
    if constexpr (has_loads(kClass)) {
      listed_ = work.list_of(tile);
      has_list_ = cuda::any_lane(listed_ != nullptr);
      mask_ = has_list_ ? uniform_mask(*listed_) : cuda::StepMask::kNone;
      look_ahead();
    } else {
      tile_ = &tile;
      put_off_ = cuda::uniform(tile.put_off);
      this->key_ -= put_off_ * kKeys;
    }
    mod.open(work.problem, work.mod_params, tile.sequence, tile.index, tile.head);
    mod.fetch(work.mod_params, place());
    return true;
  }

  FULMEN_DEVICE cuda::ScorePlace place() const { return {query_, this->key_, mask_}; }

  /// Once the present block's scores are changed.
  FULMEN_DEVICE void fetch_next(const ScoreModParams& mod_params, Mod& mod) const {
    if (has_loads(kClass) && !this->last()) mod.fetch(mod_params, next_place());
  }

  FULMEN_DEVICE void advance() {
    if constexpr (has_loads(kClass)) {
      const cuda::ScorePlace next = next_place();
      this->key_ = next.key;
      mask_ = next.mask;
      --this->blocks_left_;
      look_ahead();
    } else {
      const bool turns = this->blocks_left_ == put_off_;
      KvBlockIterator<kKeys>::advance();
      if (turns) this->key_ = cuda::uniform(tile_->key);
    }
  }

  /// How many of the next blocks hide nothing from the warpgroup, and have another such after them.
  /// The caller must step down through them all.
  FULMEN_DEVICE int unmasked_run(const QueryTile& tile, int warp) {
    const bool follows_list = has_loads(kClass) && has_list_;
    const int listed = follows_list ? cuda::uniform(int{next_.run()}) : INT_MAX;
    if (listed < 2) return 0;
    const int row = tile.row + warp / 4 * kGroupRows;
    const bool inside = row >= 0 && row + kGroupRows <= tile.sequence.q_len;
    if (!cuda::uniform(int{inside}) || this->key_ > this->seen_by_all_.end) return 0;
    const int before_turn = !has_loads(kClass) && this->blocks_left_ >= put_off_ ? put_off_ : 0;
    const int seen = (this->key_ - this->seen_by_all_.begin) / kKeys;
    const int blocks = min(min(seen, listed), this->blocks_left_ - before_turn) - 1;
    if (follows_list && blocks > 0) next_ = *(listed_ += blocks);
    return blocks;
  }

  FULMEN_DEVICE void step_down() { KvBlockIterator<kKeys>::advance(); }
  FULMEN_DEVICE cuda::ScorePlace place_below() const { return {query_, this->key_ - kKeys}; }

 private:
  static FULMEN_DEVICE cuda::StepMask uniform_mask(cuda::MaskStep step) {
    return cuda::MaskStep{0, cuda::uniform(step.rest)}.mask();
  }

  /// An entry is loaded a step before it is needed.
  FULMEN_DEVICE void look_ahead() {
    if (has_list_ && !this->last()) next_ = *++listed_;
  }

  FULMEN_DEVICE cuda::ScorePlace next_place() const {
    if (!has_list_) return {query_, this->key_ - kKeys};
    return {query_, cuda::uniform(next_.first), uniform_mask(next_)};
  }

  int query_;
  cuda::StepMask mask_ = cuda::StepMask::kNone;
  const QueryTile* tile_;
  int put_off_;
  bool has_list_;
  const cuda::MaskStep* listed_;
  cuda::MaskStep next_;
};

template <int kKeys, ScoreClass kClass>
using KvBlockIteratorFor =
    std::conditional_t<has_score_mod(kClass), ModKvBlockIterator<kKeys, kClass>,
                       KvBlockIterator<kKeys>>;

}  // namespace fulmen::kernels::sm90

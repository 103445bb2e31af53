// A consumer warp's way through the steps of a tile of keys. Scores are transposed here: keys by
// queries. `first` is always the warp's first key in the tile.
#pragma once

#include <climits>

#include "kernels/cuda/attention/score_mod/single_mod.cuh"
#include "kernels/cuda/attention/sm90/key_work.cuh"
#include "kernels/cuda/device/sm90/shared_tile.cuh"

namespace fulmen::kernels::sm90 {

/// The queries that see all of the warp's keys.
FULMEN_DEVICE Range queries_seeing_warp(const KeyPlace& tile, int first) {
  const Range keys{tile.key + first, tile.key + first + 16};
  const Range all = tile.sequence.queries_seeing_all(keys);
  return {cuda::uniform(all.begin), cuda::uniform(keys.end > tile.sequence.k_len ? 0 : all.end)};
}

template <int kQueries>
class QBlockIterator {
 public:
  /// Returns false when the tile ends the work.
  FULMEN_DEVICE bool open(const KeyTile& tile, int first) {
    seeing_all_ = queries_seeing_warp(tile, first);
    const QuerySteps& steps = tile.steps;
    steps_ = {cuda::uniform(steps.left),
              cuda::uniform(steps.head),
              cuda::uniform(steps.block),
              {cuda::uniform(steps.heads.begin), cuda::uniform(steps.heads.end)},
              cuda::uniform(steps.direction)};
    return steps_.left > 0;
  }

  FULMEN_DEVICE const QuerySteps& steps() const { return steps_; }
  FULMEN_DEVICE bool last() const { return steps_.left == 1; }
  FULMEN_DEVICE void advance() { steps_.advance(); }

  /// Whether this step needs the slow way to its probabilities.
  FULMEN_DEVICE bool needs_care(const float (&lse)[kQueries]) const {
    return cuda::any_huge<kQueries>(lse) || row() < seeing_all_.begin ||
           row() + kQueries > seeing_all_.end;
  }

  /// Turns raw products into probabilities.
  FULMEN_DEVICE void to_probs(Accumulator<kQueries>& scores, const KeyTile& tile, int first,
                              float scale, const float* lse, bool careful) const {
    if (!careful) {
      cuda::recompute_probs(scores, scale, cuda::ColumnValues{lse});
    } else {
      cuda::finalise_scores(scores, scale);
      cuda::hide_unseen_queries(scores, tile.sequence, tile.key + first, row());
      cuda::recompute_final_probs(scores, cuda::ColumnValues{lse});
    }
  }

 private:
  FULMEN_DEVICE int row() const { return steps_.block * kQueries; }

  QuerySteps steps_;
  Range seeing_all_;
};

/// The same for calls with a score modifier. It keeps the warp's score modifier
/// in step, which is a ScoreMod, or just HeadTerms.
template <int kQueries>
class ModQBlockIterator {
 public:
  template <typename Mod>
  FULMEN_DEVICE bool open(const ModKeyWork& work, const ModKeyTile& tile, int first, Mod& mod) {
    tile_ = &tile;
    step_ = cuda::uniform(tile.steps);
    if (step_.left == 0) return false;
    key_ = cuda::uniform(tile.key + first);
    seeing_all_ = queries_seeing_warp(tile, first);
    enter(work, step_, true, mod);
    look_ahead();
    return true;
  }

  FULMEN_DEVICE bool last() const { return step_.left == 1; }
  FULMEN_DEVICE void advance() {
    step_ = next();
    look_ahead();
  }
  FULMEN_DEVICE cuda::ScorePlace place() const { return {step_.first, key_, step_.mask}; }

  /// Once the score modifier has done all its work on the present step.
  template <typename Mod>
  FULMEN_DEVICE void prepare_next(const ModKeyWork& work, Mod& mod) const {
    if (last()) return;
    const cuda::Step step = next();
    enter(work, step, step.head != step_.head, mod);
  }

  /// How many of the next steps hide nothing from the 64 keys from `first` on, and have another
  /// such in the same head after them.
  FULMEN_DEVICE int unmasked_run(int first, bool has_list) const {
    const int listed = has_list ? cuda::uniform(int{next_.run}) : INT_MAX;
    if (listed < 2) return 0;
    const Range keys{tile_->key + first, tile_->key + first + 64};
    const Range all = tile_->sequence.queries_seeing_all(keys);
    const int next = step_.first + kQueries;
    const bool starts = keys.end <= tile_->sequence.k_len && next >= all.begin;
    return cuda::uniform(starts ? min(min((all.end - next) / kQueries, listed), step_.left - 1) - 1
                                : 0);
  }

  /// Through such a run. look_ahead must follow its last step.
  FULMEN_DEVICE void step_up() {
    step_.first += kQueries;
    --step_.left;
  }
  FULMEN_DEVICE cuda::ScorePlace place_above() const { return {step_.first + kQueries, key_}; }

  /// Works the next step out while products are running.
  FULMEN_DEVICE void look_ahead() { next_ = tile_->steps.after(step_); }

  FULMEN_DEVICE bool masked() const {
    return step_.first < seeing_all_.begin || step_.first + kQueries > seeing_all_.end;
  }

  FULMEN_DEVICE void hide(Accumulator<kQueries>& scores) const {
    if (!masked()) return;
    cuda::hide_unseen_queries(scores, tile_->sequence, key_, step_.first);
  }

 private:
  FULMEN_DEVICE cuda::Step next() const {
    cuda::Step step = cuda::uniform(next_);
    step.left = step_.left - 1;
    return step;
  }

  template <typename Mod>
  FULMEN_DEVICE void enter(const ModKeyWork& work, const cuda::Step& step, bool new_head,
                           Mod& mod) const {
    if (new_head)
      mod.open(work.problem(), work.mod_params, tile_->sequence, tile_->index, step.head);
    if constexpr (requires { &Mod::fetch; }) {
      mod.fetch(work.mod_params, {step.first, key_, step.mask});
    }
  }

  const ModKeyTile* tile_;
  cuda::Step step_, next_;
  int key_;
  Range seeing_all_;
};

}  // namespace fulmen::kernels::sm90

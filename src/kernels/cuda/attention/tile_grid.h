// Tiles for kernels that give each a block of its own, dearest first.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/tile_steps.h"
#include "kernels/cuda/attention/varlen_plan.h"

namespace fulmen::kernels::cuda {

struct GridTile {
  Sequence sequence;
  int index = -1;  ///< The sequence's, for sequence_at. Negative for a block with no tile.
  int row = 0;     ///< The first query, or key.
  int kv_head = 0;
  int result_head = 0;  ///< The query head, or kv_head * splits + split.
  TileSteps steps;
};

class TileGrid {
 public:
  /// Queues the making of what the grid needs in order_bytes of `memory`.
  TileGrid(const AttentionProblem& problem, const ScoreModParams& mod_params, StepCut cut,
           void* memory, const Launch& launch)
      : TileGrid(problem, cut) {
    if (problem.packed()) plan_ = make_plan(problem, cut.tile, memory, launch);
    lists_ = make_step_lists(problem, mod_params, cut, memory, launch);
  }

  /// For a batch with no mask, whose sequences aren't packed.
  TileGrid(const AttentionProblem& problem, StepCut cut)
      : problem_(problem),
        cut_(cut),
        heads_(cut.tile.along == Cut::Along::kKeys ? problem.kv_heads * cut.splits
                                                   : problem.heads) {}

  [[nodiscard]] FULMEN_HOST_DEVICE const AttentionProblem& problem() const { return problem_; }
  [[nodiscard]] int size() const {
    return static_cast<int>(most_tiles(problem_, cut_.tile) * heads_);
  }

  /// kKeys says along which side the tiles were cut.
  template <bool kKeys>
  [[nodiscard]] FULMEN_HOST_DEVICE GridTile at(int item) const {
    GridTile tile;
    int heads = heads_;
    if (plan_ != nullptr) {
      if (item / heads_ >= plan_->slots) return tile;
      const PlanSlot& slot = plan_->table()[item / heads_];
      tile.sequence = slot.sequence;
      tile.index = slot.index;
      item -= slot.first_slot * heads_;
    } else {
      tile.sequence = {0, 0, problem_.q_rows, 0, problem_.k_rows};
      heads *= problem_.batch;
    }
    const Sequence& sequence = tile.sequence;
    const int tiles = ceil_div(kKeys ? sequence.k_len : sequence.q_len, cut_.tile.rows);
    const int per_kv_head = heads_ / problem_.kv_heads;
    const int group = problem_.heads / problem_.kv_heads;
    const std::int64_t cached = kKeys ? cached_heads(problem_, sequence.q_len) / group
                                      : cached_heads(problem_, sequence.k_len);
    const auto section = clamped<std::int64_t>(cached * per_kv_head, kLeastSection, heads);
    const Work work = planned_work(item, tiles, heads, static_cast<int>(section));
    if (plan_ == nullptr) {
      tile.index = work.head / heads_;
      tile.sequence = sequence_at(problem_, tile.index);
    }
    tile.row = (kKeys ? tiles - 1 - work.tile : work.tile) * cut_.tile.rows;
    tile.result_head = work.head % heads_;
    tile.kv_head = tile.result_head / per_kv_head;
    tile.steps =
        kKeys ? steps_up_queries(sequence, tile.index, tile.row, tile.kv_head, group,
                                 tile.result_head % per_kv_head, cut_, lists_)
              : steps_down_keys(sequence, tile.index, tile.row, tile.result_head, cut_, lists_);
    return tile;
  }

 private:
  /// Heads that run side by side find each other's blocks in L2 even when they don't all fit it.
  static constexpr int kLeastSection = 4;

  AttentionProblem problem_;
  StepCut cut_;
  int heads_;
  Plan* plan_ = nullptr;
  StepLists lists_;
};

}  // namespace fulmen::kernels::cuda

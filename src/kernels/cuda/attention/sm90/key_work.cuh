// How the kernels that hold keys get their tiles.
#pragma once

#include "kernels/cuda/attention/sm90/key_tiles.h"
#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/cuda/attention/varlen_plan.h"
#include "kernels/cuda/device/sm90/tile_queue.cuh"

namespace fulmen::kernels::sm90 {

/// A launch's tiles. A worker is a block, or a cluster.
struct KeyWork {
  using Tile = KeyTile;

  KeyTiles tiles;
  int workers;
  cuda::StaticSchedule schedule;  ///< Used when there is no plan.
  cuda::Plan* plan = nullptr;

  /// Queues the making of a plan in `memory`, if the problem needs one.
  KeyWork(const KeyTiles& key_tiles, int most_workers, void* memory, const cuda::Launch& launch,
          bool may_plan = true)
      : tiles(key_tiles),
        workers(static_cast<int>(min<std::int64_t>(
            cuda::most_tiles(problem(), tiles.cut().tile) * tiles.result_heads(), most_workers))) {
    if (!cuda::needs_plan(problem())) {
      schedule = tiles.dense_schedule(workers);
    } else if (may_plan) {
      plan = cuda::make_plan(problem(), tiles.cut().tile, memory, launch);
    }
  }

  FULMEN_HOST_DEVICE const AttentionProblem& problem() const { return tiles.problem(); }

  FULMEN_DEVICE KeyTile fetch(int step, int worker) const {
    if (plan == nullptr) return tiles.dense(schedule.at(worker, step));
    const int item = take_item(plan->next, step);
    const int slot = item / tiles.result_heads();
    if (slot >= plan->slots) return {};
    return tiles.planned(plan->table()[slot], item);
  }
};

/// Under a mask every worker is a block, and tiles that aren't packed are dealt from a counter,
/// head by head.
struct ModKeyWork : KeyWork {
  using Tile = ModKeyTile;

  ScoreModParams mod_params;
  cuda::StepLists lists;

  /// Queues the making of a plan and lists, as needed, in `memory`.
  ModKeyWork(const KeyTiles& key_tiles, const ScoreModParams& mod, int most_workers, void* memory,
             const cuda::Launch& launch)
      : KeyWork(key_tiles, most_workers, memory, launch, cuda::may_plan(key_tiles.problem(), mod)),
        mod_params(mod),
        lists(cuda::make_step_lists(problem(), mod, tiles.cut(), memory, launch)) {}

  FULMEN_DEVICE ModKeyTile fetch(int step, int worker) const {
    return tiles.score_mod(
        plan == nullptr ? tiles.dense(dense_work(step, worker)) : KeyWork::fetch(step, worker),
        lists);
  }

 private:
  FULMEN_DEVICE cuda::Work dense_work(int step, int worker) const {
    if (lists.present()) {
      const int count = ceil_div(problem().k_rows, tiles.cut().tile.rows);
      const int item = take_item(*lists.counter, step);
      if (item / count >= problem().batch * tiles.result_heads()) return {};
      return {item / count, count - 1 - item % count};
    }
    cuda::Work work = schedule.at(worker, step);
    if (work.exists() && shares_bias(problem(), mod_params)) {
      work.head = batch_first(work.head, problem().batch, tiles.result_heads());
    }
    return work;
  }
};

}  // namespace fulmen::kernels::sm90

// The large-M kernel's tile scheduler: static (split_k.h), or with groups from a counter.
#pragma once

#include "kernels/cuda/gemm/sm90/large_m/layout.cuh"

namespace fulmen::kernels::sm90 {

/// One step of the static schedule. With groups along K it reads global memory.
template <GemmTile kTile>
FULMEN_DEVICE LargeMWork work_at(const LargeMArguments& arguments, int block, int step) {
  const GemmParams& params = arguments.params;
  const TilePart part = arguments.schedule.at(block, step);
  const TileOrder::Place place = own_tile(arguments.schedule.plan(), arguments.order.at(part.tile));
  LargeMWork work{{{place.batch, {place.row * kTile.rows(), params.m}, place.column}, kTile.groups},
                  part,
                  place.batch,
                  0};
  if (params.is_k_grouped()) {
    const Range ks = params.k_range(place.batch);
    work.part.k_tiles.end = max(ceil_div(ks.size(), int{kPanelRows}), 1);
    work.matrix = ks.begin;
    work.first_k = ks.size() - work.part.k_tiles.end * kPanelRows;
  }
  return work;
}

/// Calls visit(work) for each tile of the block, in a whole warp or with kAlone in one thread.
/// First it waits for the kernel before. If it knows the first tile sooner, it calls early(work)
/// with that.
template <bool kGrouped, bool kAlone, typename T, GemmTile kTile, typename Early, typename Visit>
FULMEN_DEVICE void for_each_tile(const LargeMArguments& arguments, LargeMShared<T, kTile>& shared,
                                 const Early& early, const Visit& visit) {
  const SplitKSchedule& schedule = arguments.schedule;
  if constexpr (kGrouped) {
    cuda::pdl_wait();
    for (Cursor cursor(shared.queue.pipeline);; cursor.advance()) {
      QueuedTile tile = shared.queue.wait(cursor);
      if constexpr (kAlone) {
        cursor.empty().arrive();
      } else {
        tile.rows = {cuda::uniform(tile.rows.begin), cuda::uniform(tile.rows.end)};
        tile.row_panels = cuda::uniform(tile.row_panels);
        cursor.empty().arrive_as_warp();
      }
      if (tile.rows.empty()) return;
      visit(
          LargeMWork{tile, {0, {0, schedule.plan().k_tiles}, SplitRole::kWhole, 0}, tile.group, 0});
    }
  } else {
    const int block = block_index() >> schedule.plan().paired();
    if (arguments.params.is_k_grouped()) cuda::pdl_wait();
#pragma unroll 1
    for (int step = block; step < schedule.end(block); step = schedule.next(step)) {
      LargeMWork work = work_at<kTile>(arguments, block, step);
      if (!kAlone) work.part.k_tiles.end = cuda::uniform(work.part.k_tiles.end);
      if (step == block) {
        early(work);
        cuda::pdl_wait();
      }
      visit(work);
    }
  }
}

/// How many of the last tiles are cut into two of half the height, so that blocks end together.
FULMEN_DEVICE int halved_tiles(const LargeMArguments& arguments, int tiles) {
  if (!arguments.in_step) return block_count() / 3;
  const int last_round = tiles % block_count();
  return 2 * last_round <= block_count() ? last_round : 0;
}

/// A warp's whole job: announces the tiles of the groups, and clears the rows that no group has.
///
/// Blocks take each tile from a counter, as late as can be. That starts those with the same weights
/// together, and L2 then serves all but the first. A group's last tiles are short, and blocks that
/// end them early drift apart. With large groups under a lasting load that costs about 5%, more
/// than the work it saves, so there a short tile takes as long as any.
template <typename T, GemmTile kTile>
FULMEN_DEVICE void schedule_groups(const LargeMArguments& arguments,
                                   LargeMShared<T, kTile>& shared) {
  static_assert(kTile.groups == 2);
  using Tiles = cuda::GroupTiles<kTile.rows()>;
  const GemmParams& params = arguments.params;
  Tiles tiles(params, arguments.across);
  cuda::pdl_wait();
  for (int taken = 0, step = 0, whole = INT_MAX;; ++taken) {
    const int index =
        cuda::uniform(cuda::lane_index() == 0 ? take_item(*arguments.counter, taken) : 0);
    const bool halved = index >= whole;
    GroupTile tile = tiles.at(halved ? whole + (index - whole) / 2 : index);
    const bool ends = tile.rows.empty();
    if (halved) {
      const int middle = tile.rows.begin + min(tile.rows.size(), int{kPanelRows});
      ((index - whole) % 2 == 0 ? tile.rows.end : tile.rows.begin) = middle;
    }
    const bool announces = ends || (tile.group < params.groups && !tile.rows.empty());
    if (!announces) {
      cuda::clear_tile(params, tile, kTile.columns >> params.is_gated());
    } else if (cuda::lane_index() == 0) {
      const bool is_short = tile.rows.size() <= kPanelRows && (halved || !arguments.in_step);
      shared.queue.push(step, {tile, is_short ? 1 : 2});
    }
    __syncwarp();
    if (ends) return;
    // The first round doesn't wait for the count, so its tiles are whole.
    if (taken == 0) {
      const int count = Tiles(params, arguments.across).count();
      whole = max(count - halved_tiles(arguments, count), block_count());
    }
    if (announces) shared.tile_wanted.wait(step++ % 2);
  }
}

}  // namespace fulmen::kernels::sm90

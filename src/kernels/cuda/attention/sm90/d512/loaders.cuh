// The loading threads of the kernel for wide heads. Each function at the end is one's whole job.
#pragma once

#include "kernels/cuda/attention/sm90/d512/layout.cuh"

namespace fulmen::kernels::sm90::d512 {

/// Loads slice `index` of the rows at `place`; `barrier` must expect all of its bytes. When it is
/// `common` to both blocks of a cluster, each loads one of its two panels for both.
template <typename T>
FULMEN_DEVICE void load_slice(Slice<T>& slice, const Source& source, MapPlace place, int index,
                              Barrier& barrier, bool common, Reuse reuse) {
  static_assert(Slice<T>::kPanels == 2);
  const auto load_panel = [&](int panel, bool for_both) {
    asm volatile(
        "{ .reg .pred both; setp.ne.b32 both, %10, 0;"
        "  @both cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %9}], [%6], %7, %8;"
        "  @!both cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %9}], [%6], %8; }" ::"r"(
            slice.address() + panel * Slice<T>::kPanelBytes),
        "l"(&source.map), "r"(index * kSliceColumns + panel * Slice<T>::kPanelColumns),
        "r"(place.row), "r"(place.head), "r"(place.batch), "r"(barrier.address()),
        "h"(std::uint16_t{0b11}), "l"(static_cast<std::uint64_t>(reuse)), "n"(kMapRows),
        "r"(int{for_both})
        : "memory");
  };
  if (common) return load_panel(cluster_rank(), true);
  load_panel(0, false);
  load_panel(1, false);
}

/// Waits for the ring's next stage to be free, and loads a slice into it.
template <typename T, int kStages>
FULMEN_DEVICE void push_slice(Cursor<kStages>& ring, Slice<T> (&slices)[kStages],
                              const Source& source, MapPlace place, int index, bool common) {
  ring.wait_empty();
  ring.full().arrive_expecting(Slice<T>::kBytes);
  load_slice(slices[ring.stage()], source, place, index, ring.full(), common, Reuse::kNormal);
  ring.advance();
}

template <Config kConfig>
FULMEN_DEVICE MapPlace block_place(const Tile& tile, const cuda::Step& step) {
  const MapPlace& start = tile.streamed;
  return {start.row + step.first, kConfig.holds_keys() ? step.head : start.head, start.batch};
}

/// Announces the block's tiles one by one, and loads the slices that stay in shared memory.
template <typename T, Config kConfig>
FULMEN_DEVICE void schedule_and_load_held(const ArgumentsFor<kConfig>& arguments,
                                          Shared<T, kConfig>& shared) {
  for (int step = 0;; ++step) {
    const Tile tile = arguments.side.fetch(step, arguments.statistics.rows);
    shared.queue.push(step, tile);
    if (tile.steps.left == 0) return;
    const Cursor cursor(shared.held_pipeline, step);
    cursor.wait_empty();
#pragma unroll
    for (int product = 0; product < kConfig.products(); ++product) {
      const Source& source = arguments.held[product];
#pragma unroll 1
      for (int i = product == 0 ? kConfig.register_slices : 0; i < source.slices; ++i) {
        cursor.full().expect(Slice<T>::kBytes);
        load_slice(shared.held[product * kMostSlices + i - kConfig.register_slices], source,
                   tile.held, i, cursor.full(), false, Reuse::kNone);
      }
    }
    cursor.full().arrive();
  }
}

/// Loads all that the scorer streams: first the held slices that it keeps in registers.
template <typename T, Config kConfig>
FULMEN_DEVICE void load_scored(const ArgumentsFor<kConfig>& arguments, Shared<T, kConfig>& shared) {
  const bool clustered = arguments.side.cluster() > 1;
  Cursor ring(shared.scored_pipeline);
  Cursor statistics(shared.statistics_pipeline);
  for (Queue::Reader tiles(shared.queue.pipeline);; tiles.advance()) {
    const Tile& tile = shared.queue.wait(tiles);
    cuda::Step step = tile.steps;
    if (step.left == 0) break;
#pragma unroll 1
    for (int i = 0; i < kConfig.register_slices; ++i) {
      push_slice(ring, shared.scored, arguments.held[0], tile.held, i, false);
    }
#pragma unroll 1
    for (; step.left > 0; step = tile.steps.after(step)) {
      const MapPlace place = block_place<kConfig>(tile, step);
#pragma unroll
      for (int product = 0; product < kConfig.products(); ++product) {
        const Source& source = arguments.scored[product];
#pragma unroll 1
        for (int i = 0; i < source.slices; ++i) {
          push_slice(ring, shared.scored, source, place, i, clustered);
        }
      }
      if constexpr (kConfig.holds_keys()) {
        constexpr int kBytes = kRows * sizeof(float);
        const cuda::QueryStatistics& all = arguments.statistics;
        const std::int64_t start =
            all.rows.start(step.head, tile.scratch_block + step.first / kRows);
        auto& [lse, delta] = shared.statistics[statistics.stage()];
        statistics.wait_empty();
        statistics.full().arrive_expecting(kConfig.products() * kBytes);
        load_bytes(lse, all.lse + start, kBytes, statistics.full());
        if (kConfig.products() > 1) load_bytes(delta, all.delta + start, kBytes, statistics.full());
        statistics.advance();
      }
    }
    tiles.empty().arrive();
  }
  if (clustered) ring.drain();
}

/// Loads an adder's slices of every block.
template <typename T, Config kConfig>
FULMEN_DEVICE void load_added(const ArgumentsFor<kConfig>& arguments, Shared<T, kConfig>& shared,
                              int adder) {
  const bool clustered = arguments.side.cluster() > 1;
  Cursor ring(shared.added_pipelines[adder]);
  for (Queue::Reader tiles(shared.queue.pipeline);; tiles.advance()) {
    const Tile& tile = shared.queue.wait(tiles);
    cuda::Step step = tile.steps;
    if (step.left == 0) break;
#pragma unroll 1
    for (; step.left > 0; step = tile.steps.after(step)) {
      const MapPlace place = block_place<kConfig>(tile, step);
#pragma unroll 1
      for (int i = adder; i < arguments.added.slices; i += kAdders) {
        push_slice(ring, shared.added[adder], arguments.added, place, i, clustered);
      }
    }
    tiles.empty().arrive();
  }
  if (clustered) ring.drain();
}

}  // namespace fulmen::kernels::sm90::d512

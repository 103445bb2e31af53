// Decode steps with many rows for each key/value head, as with drafts or large groups: swap-AB.
//
// Algorithm. Persistent, warp-specialised blocks work through work items (paged/split_kv.h). The
// operands of both GEMMs are swapped: keys and values are wgmma's left operand, which may lie in
// registers. So the tensor cores' time goes with the rows, and an FP8 cache is dequantised just
// once, to fp16, by the warp that uses it. bf16 queries follow it there, scaled by a power of two.
// A warpgroup overlaps little by itself; a multiprocessor has two.
//
// The warps of a warpgroup have different keys of the same rows, so they share the softmax's
// references. As in attention/softmax.cuh, those stay until they prove too low.
//
// Shared memory (layout.cuh). For each warpgroup Q, P and its rows' state; rings of keys and of
// values; the scheduler and a ring of work items.
//
// Barriers. Every ring is a Pipeline. A warpgroup meets twice for each block of keys: to vote on
// the references, and when P is written.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/paged/combine.h"
#include "kernels/cuda/paged/prefetch.cuh"
#include "kernels/cuda/paged/sm90/swap_ab/consumer.cuh"

namespace fulmen::kernels::sm90 {

/// One warp's whole job: the keys, or for pool 1 the values. A key that must not be read stands for
/// the nearest that may, and is then masked.
template <typename Shared>
FULMEN_DEVICE void load_blocks(const cuda::PagedCall& call, Shared& shared, int pool) {
  using Block = typename Shared::Block;
  constexpr int kKeys = Shared::kKeys;
  constexpr int kElementBytes = Shared::kConfig.fp8 ? 1 : 2;
  constexpr unsigned kLanes = Block::kPanelChunks;
  const unsigned lane = cuda::lane_index();
  Cursor ring(shared.pipelines[pool]);
  shared.for_items([&](const cuda::WorkItem& item) {
    const Range keys = Shared::keys_of(item);
    if (keys.empty()) return;
    const char* start = (pool == 0 ? call.k : call.v).at(0, 0, item.kv_head) + lane % kLanes * 16;
    const auto readable = [&](int key) {
      return clamped<int>(key + lane, item.keys.begin, item.keys.end - 1);
    };
    int entries[kKeys / 32];
    const auto fetch_entries = [&](int key) {
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        entries[i] = *call.plan.entry_of(item.index, readable(key + 32 * i));
      }
    };
    fetch_entries(keys.begin);
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += kKeys, ring.advance()) {
      std::uint32_t chunks[kKeys / 32];
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        chunks[i] = call.chunk_of<kElementBytes>(entries[i], readable(key + 32 * i));
      }
      fetch_entries(key + kKeys);
      ring.wait_empty();
      const std::uint32_t block = shared.blocks[pool][ring.stage()].address();
#pragma unroll
      for (unsigned row = 0; row < kKeys; row += 32 / kLanes) {
        const std::uint64_t chunk =
            __shfl_sync(cuda::kWholeWarp, chunks[row / 32], row % 32 + lane / kLanes);
        const std::uint32_t target = block + row / 8 * 8 * Block::kPitch +
                                     Block::offset(row % 8 + lane / kLanes, lane % kLanes);
#pragma unroll
        for (int panel = 0; panel < Block::kChunks / kLanes; ++panel) {
          if (16 * (panel * kLanes + lane % kLanes) >= Shared::kConfig.row_bytes()) continue;
          call.stream_chunk(target + panel * Block::kPanelBytes,
                            start + 16 * (chunk + panel * kLanes));
        }
      }
      asm volatile(
          "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full().address())
          : "memory");
    }
  });
  cuda::wait_for_all_chunks();
}

/// Asks L2 for what a work item starts with, while those before it are worked on.
FULMEN_DEVICE void prefetch_item(const cuda::PagedCall& call, const cuda::WorkItem& item,
                                 Range keys) {
  constexpr int kSectorEntries = 8;
  const int lane = cuda::lane_index();
  const int step = kSectorEntries * min<int>(call.plan.page_size, 256);
#pragma unroll 1
  for (int key = keys.begin + lane * step; key < min(keys.end, item.keys.end); key += 32 * step) {
    cuda::prefetch_at(call.plan.entry_of(item.index, key));
  }
#pragma unroll 1
  for (int row = lane; row < item.rows.count; row += 32) {
    const cuda::TokenHead place = call.place_of(item.rows, row, item.kv_head);
    cuda::prefetch_row(call.q, item.rows.batch, place.token, place.head);
  }
}

template <typename Shared>
__global__ void __launch_bounds__(block_threads(Shared::kConfig.groups()), Shared::kConfig.blocks())
    swap_ab_kernel(const __grid_constant__ cuda::PagedCall call) {
  constexpr int kGroups = Shared::kConfig.groups();
  auto& shared = dynamic_shared<Shared>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers();
  publish_barriers(false);
  cuda::pdl_trigger();

  if (warp >= 4) {
    take_registers<kGroups == 1 ? 216 : 232>();
    cuda::prefetch_first_keys(call, static_cast<int>(threadIdx.x) - kWarpgroup,
                              kGroups * kWarpgroup);
    SwapAbConsumer<Shared> consumer(call, shared, warp - 4);
    shared.for_items([&](const cuda::WorkItem& item) { consumer.run(item); });
    return;
  }
  give_registers<40>();
  if (warp == 3) {
    return shared.for_items(
        [&](const cuda::WorkItem& item) { prefetch_item(call, item, Shared::keys_of(item)); });
  }
  if (warp > 0) return load_blocks(call, shared, warp - 1);
  // Every other warp waits for its first work item from here, and so for the kernel before.
  cuda::pdl_wait();
  cuda::start_scheduler(shared.scheduler, call.plan);
  if (cuda::lane_index() != 0) return;
  for (int step = 0;; ++step) {
    const cuda::WorkItem item = shared.scheduler.next_in_share(call.plan, call.tasks);
    shared.queue.push(step, item);
    if (item.blocks.empty()) return;
  }
}

template <typename T, int kHeadDim>
void launch_swap_ab(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                    const SwapAbPlan& plan, const cuda::Launch& launch) {
  cuda::PagedCall call(params, mod_params, plan.schedule, plan.workspace);
  // Narrower rows take too many requests.
  if (plan.config.row_bytes() >= 128) call.start_early(16 << 20, plan.schedule.workers);
  const auto try_build = [&]<int kRows>() {
    if constexpr (SwapAbConfig{kHeadDim, sizeof(T) == 1, kRows}.exists()) {
      using Shared = SwapAbShared<T, kHeadDim, kRows>;
      constexpr SwapAbConfig kConfig = Shared::kConfig;
      static_assert(kConfig.blocks() * (sizeof(Shared) + 1024) <= kSharedMemoryLimit + 1024);
      if (plan.config.rows != kRows) return;
      launch_kernel<swap_ab_kernel<Shared>>(
          call, {plan.schedule.workers, block_threads(kConfig.groups()), sizeof(Shared)}, launch,
          "paged_attention");
    }
  };
  [&]<int... kRows>() { (try_build.template operator()<kRows>(), ...); }
  .template operator()<16, 32, 48, 64>();
  if (plan.schedule.may_cut_tiles()) cuda::merge_partials(call, launch);
}

}  // namespace fulmen::kernels::sm90

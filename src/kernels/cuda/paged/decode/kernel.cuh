// Attention over a paged cache when every sequence has only a few rows for each key/value head.
//
// Algorithm. Small blocks work through work items (paged/split_kv.h). Each of a block's warps takes
// every fourth step of a work item by itself (warp.cuh), and the block then merges their results.
// Loads wait in registers. While one block merges or plans, its neighbours keep memory busy.
//
// Shared memory. The warps' results, the work item, and the scheduler's state.
//
// Barriers. The block's, once when the work item is known and once when the results are written.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/paged/combine.h"
#include "kernels/cuda/paged/decode/warp.cuh"
#include "kernels/cuda/paged/prefetch.cuh"

namespace fulmen::kernels::cuda {

template <int kHeadDim>
struct DecodeShared {
  alignas(16) float results[kDecodeWarps][kDecodeRows][kHeadDim + 4];
  WorkItem items[2];
  SplitKvScheduler scheduler;
};

template <int kHeadDim>
FULMEN_DEVICE void close_item(const PagedCall& call, const DecodeShared<kHeadDim>& shared,
                              const WorkItem& item) {
  const ScoreScale scale = call.score_scale(item.kv_head);
  for (int i = static_cast<int>(threadIdx.x); i < item.rows.count * (kHeadDim / 4);
       i += 32 * kDecodeWarps) {
    const int row = i / (kHeadDim / 4);
    const int column = i % (kHeadDim / 4) * 4;
    const RowPart part = merge_warps(shared.results, row, column, scale);
    if (item.slot < 0) {
      call.finish(item.rows, row, item.kv_head, column, part);
    } else {
      part.write(call.partials.at(item.slot, item.kv_head, row), column, kHeadDim);
    }
  }
}

template <typename T, int kHeadDim, bool kFp8>
__global__ void __launch_bounds__(32 * kDecodeWarps, kDecodeBlocks)
    decode_kernel(const __grid_constant__ PagedCall call) {
  auto& shared = dynamic_shared<DecodeShared<kHeadDim>>();
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  pdl_trigger();
  if (warp > 0)
    prefetch_first_keys(call, static_cast<int>(threadIdx.x) - 32, 32 * (kDecodeWarps - 1));
  pdl_wait();
  if (warp == 0) start_scheduler(shared.scheduler, call.plan);

  for (int step = 0;; step ^= 1) {
    WorkItem& item = shared.items[step];
    if (threadIdx.x == 0) item = shared.scheduler.next_in_share(call.plan, call.tasks);
    __syncthreads();
    if (item.blocks.empty()) return;
    DecodeWarp<T, kHeadDim, kFp8> own(call, item);
    own.run(item, warp);
    own.write(shared.results[warp]);
    __syncthreads();
    close_item(call, shared, item);
  }
}

template <typename T, int kHeadDim, bool kFp8>
void launch_decode(PagedCall call, const Launch& launch) {
  const PagedPlan& plan = call.plan;
  if (plan.may_cut_tiles()) call.start_early(16 << 20, plan.workers);
  launch_kernel<decode_kernel<T, kHeadDim, kFp8>>(
      call, {plan.workers, 32 * kDecodeWarps, sizeof(DecodeShared<kHeadDim>)}, launch,
      "paged_attention");
  if (plan.may_cut_tiles()) merge_partials(call, launch);
}

}  // namespace fulmen::kernels::cuda

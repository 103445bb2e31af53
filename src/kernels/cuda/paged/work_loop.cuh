// For paged kernels whose whole block works on one work item (split_kv.h) at a time.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/paged/call.cuh"
#include "kernels/cuda/paged/combine.h"

namespace fulmen::kernels::cuda {

/// Lies in shared memory.
class alignas(16) WorkLoop {
 public:
  /// Calls visit(item) from all threads, with a barrier before each.
  template <typename Visit>
  FULMEN_DEVICE void run(const PagedCall& call, const Visit& visit) {
    pdl_trigger();
    pdl_wait();
    if (threadIdx.x < 32) start_scheduler(scheduler_, call.plan);
    for (int step = 0;; step ^= 1) {
      WorkItem& item = items_[step];
      if (threadIdx.x == 0) {
        item = scheduler_.next(call.plan, call.tasks, [&] { return atomicAdd(call.counter, 1); });
      }
      __syncthreads();
      if (item.blocks.empty()) return;
      visit(item);
    }
  }

 private:
  WorkItem items_[2];
  SplitKvScheduler scheduler_;
};

/// Launches such a kernel, whose arguments have a `call`, with those before and after it.
template <auto kKernel, typename Arguments>
void launch_items(const Arguments& arguments, int threads, int shared_bytes, const Launch& launch) {
  const PagedCall& call = arguments.call;
  if (call.plan.may_have_whole_tiles()) clear_counter(call.counter, launch);
  launch_kernel<kKernel>(arguments, {call.plan.workers, threads, shared_bytes}, launch,
                         "paged_attention");
  if (call.plan.may_cut_tiles()) merge_partials(call, launch);
}

}  // namespace fulmen::kernels::cuda

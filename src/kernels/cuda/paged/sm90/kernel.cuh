// The unified kernel for a paged cache: decode and prefill in one kernel, and so in one
// arithmetic.
//
// Algorithm. A block stays on its multiprocessor and works through work items (paged/split_kv.h).
// Its warpgroups compute 64 rows each and take turns, and as in the forward kernel the stream of
// products runs on from one work item into the next. A decode step fills only a few rows of one;
// the tensor cores are still four times as fast as memory. Above head dim 256 a warpgroup has room
// for only half of the output's columns, so two compute the same scores. One more warpgroup loads:
// whole pages by TMA, and anything else 16 bytes at a time, with zeros for the slots that must not
// be read. It also dequantises an FP8 cache to 16 bits.
//
// Shared memory (layout.cuh). The tile's Q; a ring of K and V blocks; FP8 blocks on their
// way; the scheduler's state and a ring of work items.
//
// Barriers. Every ring is a Pipeline. A block is `full` when the four loading warps have arrived
// and all that they asked for is in. Consumers load the next Q themselves, once a named barrier has
// shown that the last scores are done.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"
#include "kernels/cuda/paged/combine.h"
#include "kernels/cuda/paged/prefetch.cuh"
#include "kernels/cuda/paged/sm90/consumer.cuh"
#include "kernels/cuda/paged/sm90/latent.h"
#include "kernels/cuda/paged/sm90/launcher.h"
#include "kernels/cuda/paged/sm90/producer.cuh"

namespace fulmen::kernels::sm90 {

FULMEN_DEVICE void prefetch_start(const PagedArguments& arguments, int thread, int threads) {
  const cuda::PagedCall& call = arguments.call;
  if (!arguments.direct) return cuda::prefetch_first_keys(call, thread, threads);
  const auto [sequence, kv_head, part] = arguments.direct_place();
  if (sequence >= call.plan.problem.batch) return;
  const int first = cuda::Split::start_of(part);
  const int end = min(first + call.early_keys, cuda::Split::start_of(part + 1));
  cuda::prefetch_keys(call, sequence, kv_head, cuda::guess_keys(call.plan, sequence),
                      {first + thread, end}, threads);
}

template <typename T, int kHeadDim>
__global__ void __launch_bounds__(block_threads(paged_config(kHeadDim).groups), 1)
    paged_attention_kernel(const __grid_constant__ PagedArguments arguments) {
  constexpr PagedConfig kConfig = paged_config(kHeadDim);
  auto& shared = dynamic_shared<PagedShared<T, kHeadDim>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers();
  if (warp == 1 && arguments.by_tma && elect_one()) {
    prefetch_map(arguments.k_map);
    prefetch_map(arguments.v_map);
  }
  publish_barriers(false);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    give_registers<kConfig.loader_registers()>();
    PagedLoader<T, kHeadDim>(arguments, shared, warp).run();
  } else {
    prefetch_start(arguments, static_cast<int>(threadIdx.x) - kWarpgroup,
                   kConfig.groups * kWarpgroup);
    take_registers<kConfig.consumer_registers()>();
    PagedConsumer<T, kHeadDim>(arguments, shared, warp - 4).run();
  }
}

template <typename T, int kHeadDim>
void launch_paged(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                  const UnifiedPlan& plan, const cuda::Launch& launch) {
  using Shared = PagedShared<T, kHeadDim>;
  constexpr PagedConfig kConfig = Shared::kConfig;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  const PagePools& cache = params.cache;
  const HeadShape keys = pool_shape(params);
  const HeadShape values = cuda::value_pool_shape(params, mod_params);
  // With a single page for each sequence, no box can cross a page's end whatever its size.
  const bool by_tma = cache.table.capacity >= kConfig.keys() &&
                      (keys.rows % kConfig.box_rows() == 0 || cache.table.capacity == keys.rows) &&
                      size_of(cache.k.dtype) == 2 && addressable(cache.k, keys) &&
                      addressable(cache.v, values);
  const auto map_of = [&](const HeadTensor& tensor, const HeadShape& shape) {
    const Box box{kConfig.box_rows(), Shared::Block::kPanelColumns};
    return by_tma ? make_tensor_map(tensor, shape, false, box) : CUtensorMap{};
  };
  char* merged = static_cast<char*>(params.workspace) + plan.workspace.bytes;
  PagedArguments arguments{
      .k_map = map_of(cache.k, keys),
      .v_map = map_of(cache.v, values),
      .call = {params, mod_params, plan.schedule, plan.workspace},
      .merged = plan.merge_bytes > 0 ? reinterpret_cast<float4*>(merged) : nullptr,
      .by_tma = by_tma,
      .values_in_keys = kConfig.wide() && values_lie_in_keys(params, mod_params),
      .direct = plan.direct_parts > 0,
      .direct_parts = Divisor(max(plan.direct_parts, 1))};
  if (plan.schedule.taken_rows.begin == 0 && (arguments.direct || plan.merges())) {
    arguments.call.start_early(24 << 20, plan.blocks());
  }
  if (plan.schedule.may_have_whole_tiles()) cuda::clear_counter(arguments.call.counter, launch);
  launch_kernel<paged_attention_kernel<T, kHeadDim>>(
      arguments, {plan.blocks(), block_threads(kConfig.groups), sizeof(Shared)}, launch,
      "paged_attention");
  if (plan.merges()) cuda::merge_partials(arguments.call, launch);
}

}  // namespace fulmen::kernels::sm90

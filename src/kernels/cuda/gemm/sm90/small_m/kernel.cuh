// Products that are bound by reading b: a few rows of a, or quantised weights under 16-bit rows.
//
// Algorithm. The factors change places, so that b's rows fill wgmma's 64 and a's may be as few as
// 16. A block streams 128 rows of b, 64 for each consumer warpgroup, and widens such weights in
// registers. When that makes too few blocks, the blocks of a cluster each take a part of the sum.
// They leave their sums in shared memory, and each adds up a share of all of them, in the order of
// their ranks. A block asks L2 for its first slabs while the kernel before it still runs.
// Quantised weights may come in groups, whose tiles are never split.
//
// Shared memory. A ring of stages, each a slab of b deep, which in the end holds the sums. Where it
// takes less than half a multiprocessor's, the next kernel's blocks can wait beside it.
//
// Barriers. The ring is a Pipeline. Two barriers of the cluster enclose the reading of the sums.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/gemm/sm90/launchers.h"
#include "kernels/cuda/gemm/sm90/small_m/epilogue.cuh"

namespace fulmen::kernels::sm90 {

/// One thread's whole job.
template <typename Shared>
FULMEN_DEVICE void stream_factors(const SmallMArguments& arguments, Shared& shared,
                                  const SmallMWork& work) {
  const GemmParams& params = arguments.params;
  const auto weights_at = [&](int slab, int depth) {
    return KTilePlace(arguments.b, work.tile.group, slab_row(params, work.tile.column, slab, 2),
                      depth * Shared::kElements);
  };
  prefetch_map(arguments.a.map);
  for (int depth = work.slabs.begin;
       depth < min(work.slabs.begin + arguments.early_slabs, work.slabs.end); ++depth) {
    prefetch_slab(arguments.b, weights_at(0, depth));
    prefetch_slab(arguments.b, weights_at(1, depth));
  }
  cudaGridDependencySynchronize();

  const Reuse reuse = params.m <= Shared::kTokens ? Reuse::kNone : Reuse::kNormal;
  Cursor ring(shared.pipeline);
#pragma unroll 1
  for (int depth = work.slabs.begin; depth < work.slabs.end; ++depth, ring.advance()) {
    auto& stage = shared.stages[ring.stage()];
    ring.wait_empty();
    // Any sooner, and what the next kernel asks L2 for would be gone again before it starts.
    if (depth + 1 == work.slabs.end) cudaTriggerProgrammaticLaunchCompletion();
    ring.full().arrive_expecting(sizeof stage);
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      load_slab(stage.weights[slab].address(), arguments.b, weights_at(slab, depth), ring.full(),
                reuse);
    }
#pragma unroll
    for (int panel = 0; panel < stage.tokens.kPanels; ++panel) {
      load_slab(stage.tokens.address() + panel * stage.tokens.kPanelBytes, arguments.a,
                {arguments.a, work.tile.group, work.tile.rows.begin,
                 depth * Shared::kTerms + panel * stage.tokens.kPanelColumns},
                ring.full(), Reuse::kNormal);
    }
  }
}

template <typename T, int kTokens, Stored kStored>
__global__ void __launch_bounds__(kSmallMThreads, SmallMShared<T, kTokens, kStored>::kNeighbours)
    small_m_gemm_kernel(const __grid_constant__ SmallMArguments arguments) {
  using Shared = SmallMShared<T, kTokens, kStored>;
  auto& shared = dynamic_shared<Shared>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.pipeline.init(1, arrivals_of(8));
  publish_barriers(false);

  const SmallMWork work = SmallMWork::of<Shared>(arguments);
  if (const WeightGemmParams& params = arguments.params;
      Shared::kDequantizes && params.ends.data != nullptr) {
    if (work.tile.group == params.groups && warp == 0) {
      cuda::clear_tile(params, work.tile,
                       kStreamedRows >> (params.activation == Activation::kSwiglu));
    }
    if (work.tile.group == params.groups || work.tile.rows.empty()) return;
  }
  if (warp == 8) {
    if (elect_one()) stream_factors(arguments, shared, work);
    if (arguments.splits > 1) {
      meet_cluster();
      meet_cluster();
    }
    return;
  }
  SmallMMainloop<T, kTokens, kStored> sums(arguments, shared, work, warp);
  sums.prefetch();
  cudaGridDependencySynchronize();
  SmallMEpilogue store(arguments, shared, work, warp);
  sums.run();
  arguments.splits > 1 ? sync_cluster() : named_sync(1, 2 * kWarpgroup);
  store.run();
  if (arguments.splits > 1) meet_cluster();
}

template <typename T, int kTokens, Stored kStored>
void launch_small_m_as(const WeightGemmParams& params, const cuda::Launch& launch) {
  using Shared = SmallMShared<T, kTokens, kStored>;
  static_assert(Shared::kNeighbours * (sizeof(Shared) + 1024) <= kSharedMemoryLimit + 1024);
  const TileOrder order(params, kTokens, kStreamedRows);
  const GemmParams stored = as_stored(params);
  const bool grouped = params.ends.data != nullptr;
  // Widening takes more warps than memory does.
  const int room =
      clustered_blocks(launch.multiprocessors) * (Shared::kDequantizes ? Shared::kNeighbours : 1);
  const int splits = grouped                  ? 1
                     : params.batch_invariant ? fixed_splits(stored, launch.multiprocessors)
                                              : depth_splits(stored, order.count(), room);
  const int slabs = depth_slabs(stored);
  const SmallMArguments arguments{.a = {params, params.a, params.m, kTokens},
                                  .b = {stored, params.b, params.n, kKTileRows},
                                  .params = params,
                                  .order = order,
                                  .across = column_tiles(params, kStreamedRows),
                                  .slabs = slabs,
                                  .splits = Divisor(splits),
                                  .early_slabs = splits > 1 && slabs / splits >= 32 ? 12 : 6,
                                  .out_in_fours = lies_in_runs(params, params.out, 4)};
  // Blocks that share a multiprocessor end far apart, and the last few can't keep memory busy.
  // Where long blocks are too many for one each, taking turns is faster. And the blocks of a
  // cluster are put side by side if they fit, which leaves other multiprocessors with none.
  const bool crowded = splits > 1 ? kTokens <= 16 && slabs / splits >= 16
                                  : slabs >= 32 && order.count() > launch.multiprocessors;
  const bool alone = !Shared::kDequantizes && crowded;
  const int bytes = max<int>(sizeof(Shared), alone ? kSharedMemoryLimit / 2 + 4096 : 0);
  const int blocks =
      grouped ? cuda::most_group_tiles(params, kTokens, arguments.across) : order.count() * splits;
  launch_kernel<small_m_gemm_kernel<T, kTokens, kStored>>(
      arguments, {blocks, kSmallMThreads, bytes, splits}, launch, "gemm");
}

template <typename T, Stored kStored>
void launch_small_m_with(const WeightGemmParams& params, const cuda::Launch& launch) {
  // Groups are uneven, so they get room for half as many rows again as their mean.
  const int rows =
      params.groups > 1 ? min(params.m, ceil_div(params.m, params.groups) / 2 * 3) : params.m;
  // The smallest tile sums 4-bit weights in an order of its own.
  const bool is_alike = kStored != Stored::kFp4 || !params.batch_invariant;
  if (rows <= 16 && is_alike) return launch_small_m_as<T, 16, kStored>(params, launch);
  if (rows <= 64) return launch_small_m_as<T, 64, kStored>(params, launch);
  if constexpr (sizeof(T) == 2 && kStored == Stored::kSame) {
    if (rows > 208) return launch_small_m_as<T, 2 * kDecodeRows, kStored>(params, launch);
    if (rows > 160) return launch_small_m_as<T, 208, kStored>(params, launch);
    if (rows > kDecodeRows) return launch_small_m_as<T, 160, kStored>(params, launch);
  }
  launch_small_m_as<T, kDecodeRows, kStored>(params, launch);
}

template <typename T>
void launch_small_m(const WeightGemmParams& params, const cuda::Launch& launch) {
  if constexpr (sizeof(T) == 2) {
    if (params.has_4_bits()) return launch_small_m_with<T, Stored::kFp4>(params, launch);
    if (params.b.dtype != params.a.dtype) {
      return launch_small_m_with<T, Stored::kBytes>(params, launch);
    }
  }
  launch_small_m_with<T, Stored::kSame>(params, launch);
}

}  // namespace fulmen::kernels::sm90

// Large matrix products on Hopper.
//
// Algorithm. A block stays on its multiprocessor and works through tiles of the result. One thread
// loads slabs of both factors; each consumer warpgroup sums 64 rows of the tile in registers, and
// finishes and stores them while the next tile's slabs come in. Two more warps fetch the bias and
// scales of a tile while it is being summed. With groups, one more finds the tiles.
//
// Shared memory (layout.cuh). A ring of stages, each a slab deep; two buffers of results for
// each warp; one tile's bias and scales.
//
// Barriers. The ring, the terms and the queue of tiles are Pipelines. With one more, the loader
// asks for the next tile of the groups.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"
#include "kernels/cuda/gemm/sm90/large_m/consumer.cuh"
#include "kernels/cuda/gemm/sm90/launchers.h"

namespace fulmen::kernels::sm90 {

/// One thread's whole job.
template <bool kGrouped, typename T, GemmTile kTile>
FULMEN_DEVICE void load_factors(const LargeMArguments& arguments, LargeMShared<T, kTile>& shared) {
  using Shared = LargeMShared<T, kTile>;
  constexpr int kSlabsToFindTile = 2;
  Cursor ring(shared.pipeline);
  for_each_tile<kGrouped, true, true>(arguments, shared, [&](const LargeMWork& tile) {
#pragma unroll 1
    for (int depth = 0; depth < arguments.slabs; ++depth, ring.advance()) {
      auto& stage = shared.stages[ring.stage()];
      ring.wait_empty();
      if (kGrouped) shared.tile_wanted.arrive(depth == max(arguments.slabs - kSlabsToFindTile, 0));
      ring.full().arrive_expecting((tile.row_slabs + Shared::kRightSlabs) * kWholeSlab);
      const int term = depth * (kKTileBytes / sizeof(T));
#pragma unroll
      for (int slab = 0; slab < kTile.groups; ++slab) {
        if (slab >= tile.row_slabs) break;
        // A slab past the group's end comes from past a's: zeros, which take the least power.
        const int row = tile.rows.begin + slab * kKTileRows;
        const bool spare = kGrouped && row >= tile.rows.end;
        load_slab(stage.left[slab].address(), arguments.a,
                  {arguments.a, tile.group, spare ? arguments.params.m : row, term}, ring.full(),
                  Reuse::kNormal);
      }
#pragma unroll
      for (int slab = 0; slab < Shared::kRightSlabs; ++slab) {
        const std::uint32_t target = stage.right.address() + slab * kWholeSlab;
        const KTilePlace place(arguments.b, tile.group,
                               slab_row(arguments.params, tile.column, slab, Shared::kRightSlabs),
                               term);
        load_slab(target, arguments.b, place, ring.full(), Reuse::kNormal);
      }
    }
  });
}

/// The whole job of two warps.
template <bool kGrouped, typename T, GemmTile kTile>
FULMEN_DEVICE void load_terms(const LargeMArguments& arguments, LargeMShared<T, kTile>& shared) {
  const GemmParams& params = arguments.params;
  const int thread = static_cast<int>(threadIdx.x) % kKTileRows;
  Cursor terms(shared.terms_pipeline);
  for_each_tile<kGrouped, false, true>(arguments, shared, [&](const GroupTile& tile) {
    terms.wait_empty();
#pragma unroll
    for (int own = thread; own < kTile.rows(); own += kKTileRows) {
      const int row = min(tile.rows.begin + own, params.m - 1);
      shared.row_factors[own] = cuda::row_factor(params, tile.group, row);
    }
#pragma unroll 2
    for (int slab = 0; slab < shared.kRightSlabs; ++slab) {
      const int column = slab_row(params, tile.column, slab, shared.kRightSlabs) + thread;
      const auto found = cuda::ColumnTerms::of(params, tile.group, min(column, params.n - 1));
      shared.column_scales[slab * kKTileRows + cuda::lane_order(thread)] = found.scale;
      shared.biases[slab * kKTileRows + cuda::lane_order(thread)] = found.bias;
    }
    terms.full().arrive_as_warp();
    terms.advance();
  });
}

template <typename T, int kIndex, bool kPromoted, bool kGrouped>
__global__ void __launch_bounds__(block_threads(kGemmTiles[kIndex].groups), 1)
    large_m_gemm_kernel(const __grid_constant__ LargeMArguments arguments) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  auto& shared = dynamic_shared<LargeMShared<T, kTile>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers(kGrouped, arguments.has_terms);
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.a.map);
    prefetch_map(arguments.b.map);
    prefetch_map(arguments.out_map);
  }
  publish_barriers(false);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    if constexpr (kTile.groups == 2) give_registers<producer_registers(2)>();
    if (warp == 0 && elect_one()) load_factors<kGrouped>(arguments, shared);
    if constexpr (kGrouped) {
      if (warp == 1) schedule_groups(arguments, shared);
    }
    if (warp >= 2 && arguments.has_terms) load_terms<kGrouped>(arguments, shared);
  } else {
    // Consumers touch global memory only after their first slab, and so after the kernel before.
    if constexpr (kTile.groups == 2) take_registers<consumer_registers(2)>();
    LargeMConsumer<T, kTile, kPromoted, kGrouped>(arguments, shared, warp - 4).run();
  }
}

template <typename T, int kIndex, bool kPromoted, bool kGrouped = false>
void launch_large_m_as(const WeightGemmParams& params, const cuda::Launch& launch) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  using Shared = LargeMShared<T, kTile>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  const HeadTensor out{params.out.data,          params.out.batch_stride, params.out.row_stride, 0,
                       params.out.column_stride, params.out.dtype};
  const HeadShape shape{params.batch, params.m, 1, params.out_columns()};
  // TMA stores whole 16-byte chunks, even at the end of a row.
  const bool out_by_tma = cuda::is_plain_16_bit(out, shape);
  const auto is_set = [](const OperandScale& scale) { return scale.values || scale.value != 1.0F; };
  const OperandMap a(params, params.a, params.m, kKTileRows);
  const int span = kPromoted && sizeof(T) == 1 && !cuda::scales_by_depth(params) ? kFp8Span : 1;
  const LargeMArguments arguments{
      .a = a,
      .b = {as_stored(params), params.b, params.n, kKTileRows},
      .out_map = out_by_tma ? make_tensor_map(out, shape, false, {16, kKTileRows}) : a.map,
      .params = params,
      .order = {params, kTile.rows(), kTile.columns},
      .slabs = round_up(depth_slabs(params), span),
      .splits = Divisor(kPromoted ? fixed_splits(params, launch.multiprocessors) : 1),
      .across = column_tiles(params, kTile.columns),
      .has_terms = params.alpha != 1.0F || params.bias.data != nullptr || is_set(params.a_scale) ||
                   is_set(params.b_scale),
      .in_step = has_large_groups(params),
      .out_by_tma = out_by_tma,
      .out_in_pairs = lies_in_runs(params, params.out, 2),
      .c_in_pairs = lies_in_runs(params, params.c, 2)};
  // Blocks that would only wait in the last round still draw power, and with it clock speed.
  const int rounds = ceil_div(arguments.order.count(), launch.multiprocessors);
  const int blocks = kGrouped ? min(cuda::most_group_tiles(params, kTile.rows(), arguments.across),
                                    launch.multiprocessors)
                              : ceil_div(arguments.order.count(), rounds);
  launch_kernel<large_m_gemm_kernel<T, kIndex, kPromoted, kGrouped>>(
      arguments, {blocks, block_threads(kTile.groups), sizeof(Shared)}, launch, "gemm");
}

/// Chooses its tile as if each group ended halfway through one.
template <typename T>
void launch_grouped(const WeightGemmParams& params, const cuda::Launch& launch) {
  constexpr int kRows = kGemmTiles[0].rows();
  const std::int64_t groups = min(params.m, params.groups);
  GemmParams likely = params;
  likely.m = static_cast<int>(
      min<std::int64_t>(max(params.m + groups * kRows / 2, groups * kRows), kMaxExtent));
  best_tile(likely, launch.multiprocessors, 2) == 0
      ? launch_large_m_as<T, 0, false, true>(params, launch)
      : launch_large_m_as<T, 1, false, true>(params, launch);
}

template <typename T>
void launch_large_m(const WeightGemmParams& params, const cuda::Launch& launch) {
  constexpr bool kFp8 = std::is_same_v<T, __nv_fp8_e4m3>;
  if constexpr (std::is_integral_v<T>) {
    if (cuda::scales_by_depth(params)) return launch_large_m_as<T, 1, true>(params, launch);
  }
  if constexpr (sizeof(T) == 2) {
    if (params.ends.data != nullptr) return launch_grouped<T>(params, launch);
    if (params.batch_invariant && fixed_splits(params, launch.multiprocessors) > 1) {
      return launch_large_m_as<T, 1, true>(params, launch);
    }
  }
  switch (best_tile(params, launch.multiprocessors)) {
    case 0:
      return launch_large_m_as<T, 0, kFp8>(params, launch);
    case 1:
      return launch_large_m_as<T, 1, kFp8>(params, launch);
    default:
      return launch_large_m_as<T, 2, kFp8>(params, launch);
  }
}

}  // namespace fulmen::kernels::sm90

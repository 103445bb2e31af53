// Large matrix products on Hopper.
//
// Algorithm. A block stays on its multiprocessor and works through tiles of the result. One thread
// loads slabs of both factors; each consumer warpgroup sums 64 rows of the tile in registers, and
// finishes and stores them while the next tile's slabs come in. Two more warps fetch the bias and
// scales of a tile while it is being summed.
//
// Shared memory (gemm_layout.cuh). A ring of stages, each a slab deep; two buffers of results for
// each warp; one tile's bias and scales.
//
// Barriers. The ring and the terms are Pipelines. In a cluster of two, each block loads half of b's
// slabs for both, and `empty` counts the warps of both.
#pragma once

#include "kernels/cuda/sm90/gemm_consumer.cuh"
#include "kernels/cuda/sm90/gemm_launch.h"
#include "kernels/cuda/sm90/launch.cuh"
#include "kernels/cuda/sm90/sm90.h"

namespace fulmen::kernels::sm90 {

/// One thread's whole job.
template <typename T, GemmTile kTile>
FULMEN_DEVICE void load_factors(const TiledArguments& arguments, TiledShared<T, kTile>& shared) {
  using Shared = TiledShared<T, kTile>;
  cudaGridDependencySynchronize();
  Cursor ring(shared.pipeline);
  for (int index = arguments.first_tile(); index < arguments.order.count();
       index += arguments.tile_step()) {
    const TileOrder::Place tile = arguments.place(index);
#pragma unroll 1
    for (int depth = 0; depth < arguments.slabs; ++depth, ring.advance()) {
      auto& stage = shared.stages[ring.stage()];
      ring.wait_empty();
      ring.full().arrive_expecting(sizeof stage);
      const int term = depth * (kSlabBytes / sizeof(T));
#pragma unroll
      for (int slab = 0; slab < kTile.groups; ++slab) {
        load_slab(stage.left[slab].address(), arguments.a,
                  {arguments.a, tile.batch, tile.row * kTile.rows() + slab * kSlabRows, term},
                  ring.full(), Reuse::kNormal);
      }
#pragma unroll
      for (int slab = 0; slab < Shared::kRightSlabs; ++slab) {
        const std::uint32_t target = stage.right.address() + slab * kWholeSlab;
        const SlabPlace place(arguments.b, tile.batch,
                              slab_row(arguments.params, tile.column, slab, Shared::kRightSlabs),
                              term);
        if (arguments.cluster == 1) {
          load_slab(target, arguments.b, place, ring.full(), Reuse::kNormal);
        } else if (slab % 2 == cluster_rank()) {
          load_slab_twice(target, arguments.b, place, ring.full());
        }
      }
    }
  }
  if (arguments.cluster > 1) ring.drain();
}

/// The whole job of two warps.
template <typename T, GemmTile kTile>
FULMEN_DEVICE void load_terms(const TiledArguments& arguments, TiledShared<T, kTile>& shared) {
  const GemmParams& params = arguments.params;
  const int thread = static_cast<int>(threadIdx.x) % kSlabRows;
  cudaGridDependencySynchronize();
  Cursor terms(shared.terms_pipeline);
  for (int index = arguments.first_tile(); index < arguments.order.count();
       index += arguments.tile_step(), terms.advance()) {
    const TileOrder::Place tile = arguments.place(index);
    terms.wait_empty();
#pragma unroll
    for (int own = thread; own < kTile.rows(); own += kSlabRows) {
      const int row = lesser(tile.row * kTile.rows() + own, params.m - 1);
      shared.row_factors[own] = cuda::row_factor(params, tile.batch, row);
    }
#pragma unroll 2
    for (int slab = 0; slab < shared.kRightSlabs; ++slab) {
      const int column = slab_row(params, tile.column, slab, shared.kRightSlabs) + thread;
      const auto found = cuda::ColumnTerms::of(params, tile.batch, lesser(column, params.n - 1));
      shared.column_scales[slab * kSlabRows + cuda::lane_order(thread)] = found.scale;
      shared.biases[slab * kSlabRows + cuda::lane_order(thread)] = found.bias;
    }
    terms.full().arrive_as_warp();
  }
}

template <typename T, int kIndex, bool kPromoted>
__global__ void __launch_bounds__(block_threads(kGemmTiles[kIndex].groups), 1)
    tiled_gemm_kernel(const __grid_constant__ TiledArguments arguments) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  auto& shared = dynamic_shared<TiledShared<T, kTile>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers(arguments.cluster);
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.a.map);
    prefetch_map(arguments.b.map);
    prefetch_map(arguments.out_map);
  }
  publish_barriers(arguments.cluster > 1);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    if constexpr (kTile.groups == 2) give_registers<producer_registers(2)>();
    if (warp == 0 && elect_one()) load_factors(arguments, shared);
    if (warp >= 2 && arguments.has_terms) load_terms(arguments, shared);
  } else {
    // Consumers touch global memory only after their first slab, and so after the kernel before.
    if constexpr (kTile.groups == 2) take_registers<consumer_registers(2)>();
    TiledConsumer<T, kTile, kPromoted>(arguments, shared, warp - 4).run();
  }
}

/// Whether the columns of a result can be moved two at a time.
inline bool lies_in_pairs(const GemmParams& params, const Matrix& matrix) {
  return matrix.column_stride == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % (2 * size_of(matrix.dtype)) == 0 &&
         (matrix.batch_stride | matrix.row_stride | params.out_columns()) % 2 == 0;
}

template <typename T, int kIndex, bool kPromoted>
void launch_tiled_as(const GemmParams& params, const cuda::Launch& launch) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  using Shared = TiledShared<T, kTile>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  const int cluster = cluster_for(params, kTile);
  const HeadTensor out{params.out.data,          params.out.batch_stride, params.out.row_stride, 0,
                       params.out.column_stride, params.out.dtype};
  const HeadShape shape{params.batch, params.m, 1, params.out_columns()};
  // TMA stores whole 16-byte chunks, even at the end of a row.
  const bool out_by_tma = shape.head_dim % 8 == 0 && addressable(out, shape);
  const auto is_set = [](const FactorScale& scale) { return scale.values || scale.value != 1.0F; };
  const FactorMap a(params, params.a, params.m, kSlabRows);
  const int span = kPromoted && !cuda::scales_by_depth(params) ? kFp8Span : 1;
  const TiledArguments arguments{
      .a = a,
      .b = {params, params.b, params.n, kSlabRows},
      .out_map = out_by_tma ? make_tensor_map(out, shape, false, {16, kSlabRows}) : a.map,
      .params = params,
      .order = {params, kTile.rows() * cluster, kTile.columns},
      .cluster = cluster,
      .slabs = round_up(depth_slabs(params), span),
      .has_terms = params.alpha != 1.0F || params.bias.data != nullptr || is_set(params.a_scale) ||
                   is_set(params.b_scale),
      .out_by_tma = out_by_tma,
      .out_in_pairs = lies_in_pairs(params, params.out),
      .c_in_pairs = lies_in_pairs(params, params.c)};
  const int blocks = lesser(arguments.order.count(), launch.multiprocessors / cluster) * cluster;
  launch_kernel<tiled_gemm_kernel<T, kIndex, kPromoted>>(
      arguments, {blocks, block_threads(kTile.groups), sizeof(Shared), cluster}, launch, "gemm");
}

template <typename T>
void launch_tiled(const GemmParams& params, const cuda::Launch& launch) {
  constexpr bool kFp8 = std::is_same_v<T, __nv_fp8_e4m3>;
  if constexpr (std::is_integral_v<T>) {
    if (cuda::scales_by_depth(params)) return launch_tiled_as<T, 1, true>(params, launch);
  }
  switch (best_tile(params, launch.multiprocessors)) {
    case 0:
      return launch_tiled_as<T, 0, kFp8>(params, launch);
    case 1:
      return launch_tiled_as<T, 1, kFp8>(params, launch);
    default:
      return launch_tiled_as<T, 2, kFp8>(params, launch);
  }
}

}  // namespace fulmen::kernels::sm90

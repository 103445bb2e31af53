// Products with a quantised weight, or with a weight for each group of rows.
//
// Algorithm. A block takes 32 rows of one weight, all of K, and up to 64 rows of one group. Every
// warp finds that tile for itself from the groups' ends, so the host never reads them. It is made
// for few rows in a group, where reading the weights is all that counts. Its blocks need no cluster
// and little shared memory, so they can wait beside those of the kernel before.
//
// Shared memory. Each warp's sums for eight rows, which are added in a fixed order.
#include <cstdint>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gemv/mainloop.cuh"
#include "kernels/cuda/gemm/group_tiles.cuh"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/gemm/weights.h"

namespace fulmen::kernels::cuda {
namespace {

using BlockSums = WarpSums[kWeightWarps];

FULMEN_HOST_DEVICE int tile_columns(const WeightGemmParams& params) {
  return params.activation == Activation::kSwiglu ? kWeightRows / 2 : kWeightRows;
}

FULMEN_HOST_DEVICE int tiles_across(const WeightGemmParams& params) {
  return ceil_div(params.out_columns(), tile_columns(params));
}

/// For a whole warp. With groups, it waits for the kernel before.
template <int kRows>
FULMEN_DEVICE WeightTile own_tile(const WeightGemmParams& params) {
  const int block = static_cast<int>(blockIdx.x);
  if (params.ends.data != nullptr) {
    pdl_wait();
  } else if (params.m <= kRows) {
    return {0, {0, params.m}, block * tile_columns(params)};
  }
  const GroupTile found = GroupTiles<kRows>(params, tiles_across(params)).at(block);
  return {found.group, found.rows, found.column * tile_columns(params)};
}

/// A warp has one row of the result, and each lane the sum for one row of the weight.
FULMEN_DEVICE void finish_row(const WeightGemmParams& params, const WeightTile& tile, int row,
                              float sum) {
  float value[] = {sum};
  float up = __shfl_down_sync(kWholeWarp, value[0], kWeightRows / 2);
  if (!params.gate.is_plain()) params.gate.prepare(value[0], up);
  activate(params.activation, value);
  if (params.activation == Activation::kSwiglu) value[0] *= up;

  const int column = tile.column + lane_index();
  if (lane_index() >= tile_columns(params) || column >= params.out_columns()) return;
  const Matrix& c = params.c;
  if (c.data != nullptr) {
    value[0] = fmaf(params.beta, load_float(c.data, c.dtype, c.offset(0, row, column)), value[0]);
  }
  store_float(params.out.data, params.out.dtype, params.out.offset(0, row, column), value[0]);
}

template <typename Sums>
__global__ void __launch_bounds__(32 * kWeightWarps, Sums::kNeighbours)
    gemv_kernel(const __grid_constant__ WeightGemmParams params) {
  constexpr int kStepsAhead = 4;
  auto& shared = dynamic_shared<BlockSums>();
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const WeightTile tile = own_tile<Sums::kRows>(params);
  if (tile.rows.empty()) return;
  Sums sums;
  ColumnTerms terms{1, 0};
  if (tile.group < params.groups) {
    ReadAhead ahead(params, tile);
    if (Sums::kReadsAhead) ahead.advance(kStepsAhead);
    pdl_wait();
    // Any sooner, and later kernels would read ahead at this one's cost.
    pdl_trigger();
    if (warp < tile.rows.size()) {
      terms = ColumnTerms::of(params, tile.group, tile.weight_row(params, lane_index()));
    }
    sums.add(params, tile, warp, ahead);
  }

#pragma unroll
  for (int octet = 0; octet < Sums::kRows / 8; ++octet) {
    if (8 * octet >= tile.rows.size()) break;
    if (octet > 0) __syncthreads();
    sums.write(octet, shared[warp]);
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (const WarpSums& part : shared) sum += part[warp][lane_index()];
    const int row = tile.rows.begin + 8 * octet + warp;
    if (row < tile.rows.end) finish_row(params, tile, row, terms.apply(sum, params.alpha));
  }
}

template <typename Sums>
void launch_with(const WeightGemmParams& params, const Launch& launch) {
  const int blocks = most_group_tiles(params, Sums::kRows, tiles_across(params));
  // Blocks that start beside the kernel before are put in pairs while multiprocessors stay free,
  // and widening 4 bits then takes twice as long. Over half of the shared memory keeps them apart.
  const bool alone =
      params.has_4_bits() && launch.architecture >= 90 && blocks <= launch.multiprocessors;
  const int bytes = max<int>(sizeof(BlockSums), alone ? launch.shared_bytes / 2 + 1024 : 0);
  launch_kernel<gemv_kernel<Sums>>(params, {blocks, 32 * kWeightWarps, bytes}, launch,
                                   "a product with a weight");
}

template <typename T, DType kStored>
void launch_stored(const WeightGemmParams& params, const Launch& launch) {
  if (params.m <= 8) {
    launch_with<TensorSums<T, kStored, 1>>(params, launch);
  } else if (params.m <= 16 || params.has_small_groups()) {
    launch_with<TensorSums<T, kStored, 2>>(params, launch);
  } else {
    launch_with<TensorSums<T, kStored, 8>>(params, launch);
  }
}

template <typename T>
void launch_as(const WeightGemmParams& params, const Launch& launch) {
  if (params.has_4_bits()) return launch_stored<T, DType::kUInt8>(params, launch);
  if (params.b.dtype == DType::kInt8) return launch_stored<T, DType::kInt8>(params, launch);
  if (params.b.dtype == DType::kFloat8E4M3) {
    return launch_stored<T, DType::kFloat8E4M3>(params, launch);
  }
  launch_stored<T, DType::kFloat16>(params, launch);  // Any 16 bits are taken as they are.
}

}  // namespace

bool suits_tensor_cores(const WeightGemmParams& params) {
  // A lane reads the scales of 32 terms at once.
  const Matrix& scales = params.block_scales;
  const int block = fp4::block_size(scales.dtype);
  if (params.has_4_bits() && params.k > block && !lies_in_runs(scales, 0, 32 / block)) return false;
  const int stored = params.has_4_bits() ? params.k / 2 : params.k;
  return size_of(params.a.dtype) == 2 && lies_in_runs(params.a, params.k, 8) &&
         lies_in_runs(params.b, stored, 16 / size_of(params.b.dtype));
}

bool is_faster_narrow(const WeightGemmParams& params) {
  if (params.batch_invariant || params.batch > 1 || !suits_tensor_cores(params)) return false;
  // Narrow tiles fill the GPU even when only a few groups have rows.
  constexpr int kMostGroupedRows = 32;
  if (params.ends.data != nullptr) return params.has_small_groups() && params.m <= kMostGroupedRows;
  // Every tile reads all of a, which soon costs more than the weights.
  constexpr int kMostRows = 8;
  // Only blocks that all start at once hide their first reads behind the kernel before.
  constexpr int kMostColumns = 8192;
  // A block has only a step in flight, so a sum of many steps is faster streamed.
  constexpr int kMostTerms = 8192;
  return params.has_4_bits() && params.m <= kMostRows && params.n <= kMostColumns &&
         params.k <= kMostTerms;
}

void weight_gemm(const WeightGemmParams& params, const Launch& launch) {
  if (!suits_tensor_cores(params)) return launch_with<SimtSums>(params, launch);
  if (params.a.dtype == DType::kFloat16) return launch_as<__half>(params, launch);
  launch_as<__nv_bfloat16>(params, launch);
}

}  // namespace fulmen::kernels::cuda

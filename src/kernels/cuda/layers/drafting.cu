#include "kernels/cuda/layers/drafting.h"

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 512;

struct Read {
  FULMEN_DEVICE float operator()(const Matrix& matrix, int row, int column) const {
    return load_float(matrix.data, matrix.dtype, matrix.offset(0, row, column));
  }
};

/// A thread for each element. Its column may lie past the row's end.
struct Element {
  int row, column;

  FULMEN_DEVICE explicit Element(int rows)
      : row(static_cast<int>(blockIdx.x) % rows),
        column(static_cast<int>(blockIdx.x) / rows * kThreads + static_cast<int>(threadIdx.x)) {}

  static Grid grid(int rows, int columns) { return {rows * ceil_div(columns, kThreads), kThreads}; }
};

__global__ void __launch_bounds__(kThreads)
    spread_kernel(const __grid_constant__ SpreadParams params) {
  pdl_trigger();
  pdl_wait();
  const Element own(params.rows);
  if (own.column < params.tokens) params.write(own.row, own.column);
}

__global__ void __launch_bounds__(kThreads)
    block_conv_kernel(const __grid_constant__ BlockConvParams params) {
  pdl_trigger();
  pdl_wait();
  const Element own(params.rows);
  if (own.column >= params.columns) return;
  store_float(params.out.data, params.out.dtype, params.out.offset(0, own.row, own.column),
              params.result(own.row, own.column, Read()));
}

/// A block takes a sequence, and a warp one candidate of each slot.
__global__ void __launch_bounds__(32 * kMostCandidates)
    path_kernel(const __grid_constant__ PathParams params) {
  __shared__ float sums[kMostCandidates];
  pdl_trigger();
  pdl_wait();
  const Read read;
  const int sequence = static_cast<int>(blockIdx.x);
  const int candidate = static_cast<int>(threadIdx.x) / 32;
  int before = params.anchor(sequence);
  for (int row = sequence * params.slots; row < (sequence + 1) * params.slots; ++row) {
    const int token = params.token(row, candidate);
    float sum = 0;
#pragma unroll 2
    for (int i = lane_index(); i < params.rank; i += 32) {
      sum += float_at(params.context, row, i) * read(params.predecessors, before, i) *
             read(params.successors, token, i);
    }
    sum = float_at(params.scores, row, candidate) + warp_fold(sum, plus<float>);
    if (lane_index() == 0) {
      sums[candidate] = sum;
      float_at(params.out, row, token) = sum;
    }
    __syncthreads();
    before = params.best_token(row, sums);
    __syncthreads();
  }
}

}  // namespace

void spread_logits(const SpreadParams& params, const Launch& launch) {
  launch_kernel<spread_kernel>(params, Element::grid(params.rows, params.tokens), launch,
                               "spread_logits");
}

void block_conv(const BlockConvParams& params, const Launch& launch) {
  launch_kernel<block_conv_kernel>(params, Element::grid(params.rows, params.columns), launch,
                                   "block_conv");
}

void score_path(const PathParams& params, const Launch& launch) {
  launch_kernel<path_kernel>(params, {params.sequences, 32 * params.candidates}, launch,
                             "score_path");
}

}  // namespace fulmen::kernels::cuda

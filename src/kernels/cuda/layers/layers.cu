// Embeddings, scalings and RoPE.
#include "kernels/cuda/layers/layers.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/row_chunk.cuh"

namespace fulmen::kernels::cuda {
namespace {

using namespace rows;

__global__ void __launch_bounds__(kMostThreads)
    embedding_kernel(const __grid_constant__ EmbeddingParams params) {
  pdl_trigger();
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x);
  const int token = params.tokens.held_row(row);
  const int position = params.positions.table.data != nullptr ? params.positions.row(row) : 0;
  for (int first = static_cast<int>(threadIdx.x) * kSize; first < params.columns;
       first += static_cast<int>(blockDim.x) * kSize) {
    const auto of_row = [&](int index) {
      return Chunk<>(0, max(index, 0), first, index >= 0 ? params.columns : 0);
    };
    Values sum = of_row(position).read(params.positions.table);
    const Values word = of_row(token).read(params.tokens.table);
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum.at[i] = fmaf(params.scale, word.at[i], sum.at[i]);
    of_row(row).write(params.out, sum);
  }
}

constexpr int kScalingThreads = 256;

/// A row, which may be the whole vocabulary's logits, has as many blocks as it needs.
__global__ void __launch_bounds__(kScalingThreads)
    scale_rows_kernel(const __grid_constant__ ScaleRowsParams params) {
  pdl_trigger();
  pdl_wait();
  const int row = static_cast<int>(blockIdx.x) % params.rows;
  const int part = static_cast<int>(blockIdx.x) / params.rows;
  const Chunk<> chunk(0, row, (part * kScalingThreads + static_cast<int>(threadIdx.x)) * kSize,
                      params.columns);
  Values x = chunk.read(params.x);
  const Values addend = chunk.read(params.addend);
  const Values gates = chunk.read(params.gates);
  const float factor = params.factor_of(row);
#pragma unroll
  for (int i = 0; i < kSize; ++i)
    x.at[i] = params.apply(factor * x.at[i], gates.at[i]) + addend.at[i];
  chunk.write(params.out, x);
}

/// A block takes a token, and a thread eight pairs of a head at a time.
__global__ void __launch_bounds__(kScalingThreads)
    rotate_kernel(const __grid_constant__ RotateParams params) {
  pdl_trigger();
  pdl_wait();
  const int token = static_cast<int>(blockIdx.x);
  const int parts = ceil_div(params.pairs, int{kSize});
  for (int i = static_cast<int>(threadIdx.x); i < params.heads * parts; i += kScalingThreads) {
    const int first = i % parts * kSize;
    const Chunk<> low(token, i / parts, first, params.pairs);
    const Chunk<> high(token, i / parts, first + params.pairs, 2 * params.pairs);
    const Chunk<> angles(0, params.position_of(token), first, params.pairs);
    const Values cos = angles.read(params.cos);
    const Values sin = angles.read(params.sin);
    Values a = low.read(params.x);
    Values b = high.read(params.x);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const float before = a.at[j];
      a.at[j] = before * cos.at[j] - b.at[j] * sin.at[j];
      b.at[j] = b.at[j] * cos.at[j] + before * sin.at[j];
    }
    low.write(params.x, a);
    high.write(params.x, b);
  }
}

}  // namespace

void embedding(const EmbeddingParams& params, const Launch& launch) {
  launch_kernel<embedding_kernel>(params, {params.rows, threads_for(params.columns)}, launch,
                                  "embedding");
}

void scale_rows(const ScaleRowsParams& params, const Launch& launch) {
  const int parts = ceil_div(params.columns, kScalingThreads * kSize);
  launch_kernel<scale_rows_kernel>(params, {params.rows * parts, kScalingThreads}, launch,
                                   "scale_rows");
}

void rotate(const RotateParams& params, const Launch& launch) {
  launch_kernel<rotate_kernel>(params, {params.tokens, kScalingThreads}, launch, "rotate");
}

}  // namespace fulmen::kernels::cuda

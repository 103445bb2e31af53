#include "kernels/cuda/attention/sm90/backward/finish_dq.h"

#include "kernels/cuda/attention/sm90/backward/dkv_layout.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"

namespace fulmen::kernels::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr const char* kWhat = "attention_backward";

struct FinishArguments {
  AttentionProblem problem;
  cuda::PaddedRows rows;
  const float* dq_sums;
  int sum_columns;
  cuda::RowSink dq;
};

/// A block takes one block of rows of one head, and each warp one DqPart of it.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ FinishArguments arguments) {
  cuda::pdl_trigger();
  cuda::pdl_wait();
  const AttentionProblem& problem = arguments.problem;
  const int item = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = item % problem.heads;
  const int block = item / problem.heads;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const DqPart& part = reinterpret_cast<const DqPart*>(
      arguments.dq_sums + arguments.rows.start(head, block) * arguments.sum_columns)[warp];
  Accumulator<DqPart::kColumns> tile;
#pragma unroll
  for (int i = 0; i < tile.kSize; i += 4) {
    const float4 word = __ldcs(&part.words[i / 4][cuda::lane_index()]);
    tile[i] = word.x, tile[i + 1] = word.y, tile[i + 2] = word.z, tile[i + 3] = word.w;
  }
  tile.scale_rows({problem.scale, problem.scale});

  const auto [sequence, index, block_row] = arguments.rows.find(problem, block);
  const int row = block_row + warp % 4 * 16 + warp / 4 * (arguments.rows.block_rows() - 64);
  cuda::store_rows<T>(tile, arguments.dq,
                      {sequence.batch, sequence.q_start + row, head, sequence.q_len - row,
                       warp / 4 * (arguments.sum_columns - DqPart::kColumns)});
}

}  // namespace

void finish_dq(const AttentionBackwardParams& params, const cuda::PaddedRows& rows,
               const float* dq_sums, int sum_columns, const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const FinishArguments arguments{
      problem, rows, dq_sums, sum_columns, {params.dq, problem.head_dim}};
  const Grid grid{rows.idle_block() * problem.heads, kThreads};
  if (params.q.dtype == DType::kFloat16) {
    launch_kernel<finish_kernel<__half>>(arguments, grid, launch, kWhat);
  } else {
    launch_kernel<finish_kernel<__nv_bfloat16>>(arguments, grid, launch, kWhat);
  }
}

}  // namespace fulmen::kernels::sm90

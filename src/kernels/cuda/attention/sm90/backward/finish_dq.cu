#include "kernels/cuda/attention/sm90/backward/finish_dq.h"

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

/// A block takes one block of rows of one head, and a warp 16 rows by kColumns of it at a time.
/// dkv_layout.cuh has the order of the sums.
template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ FinishArguments arguments) {
  cuda::pdl_trigger();
  cuda::pdl_wait();
  const AttentionProblem& problem = arguments.problem;
  const int item = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = item % problem.heads;
  const int block = item / problem.heads;
  const int parts = arguments.sum_columns / kColumns;
  const auto* sums = reinterpret_cast<const float4*>(
      arguments.dq_sums + arguments.rows.start(head, block) * arguments.sum_columns);
  const auto [sequence, index, block_row] = arguments.rows.find(problem, block);
#pragma unroll 1
  for (int unit = static_cast<int>(threadIdx.x / 32);
       unit < arguments.rows.block_rows() / 16 * parts; unit += static_cast<int>(blockDim.x / 32)) {
    cuda::Accumulator<kColumns> tile;
#pragma unroll
    for (int i = 0; i < tile.kSize; i += 4) {
      const float4 word = __ldcs(sums + unit * 4 * kColumns + 8 * i + cuda::lane_index());
      tile[i] = word.x, tile[i + 1] = word.y, tile[i + 2] = word.z, tile[i + 3] = word.w;
    }
    tile.scale_rows({problem.scale, problem.scale});
    const int row = block_row + unit / parts * 16;
    cuda::store_rows<T>(tile, arguments.dq,
                        {sequence.batch, sequence.q_start + row, head, sequence.q_len - row,
                         unit % parts * kColumns});
  }
}

template <int kColumns>
void launch_finish(const FinishArguments& arguments, DType dtype, const cuda::Launch& launch) {
  const int units = arguments.rows.block_rows() / 16 * (arguments.sum_columns / kColumns);
  const Grid grid{arguments.rows.idle_block() * arguments.problem.heads,
                  units % 8 == 0 ? kThreads : kThreads / 2};
  if (dtype == DType::kFloat16) {
    launch_kernel<finish_kernel<__half, kColumns>>(arguments, grid, launch, kWhat);
  } else {
    launch_kernel<finish_kernel<__nv_bfloat16, kColumns>>(arguments, grid, launch, kWhat);
  }
}

}  // namespace

void finish_dq(const AttentionBackwardParams& params, const cuda::PaddedRows& rows,
               const float* dq_sums, int sum_columns, const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const FinishArguments arguments{
      problem, rows, dq_sums, sum_columns, {params.dq, problem.head_dim}};
  const auto launch_as = sum_columns % 64 == 0 ? launch_finish<64> : launch_finish<32>;
  launch_as(arguments, params.q.dtype, launch);
}

}  // namespace fulmen::kernels::sm90

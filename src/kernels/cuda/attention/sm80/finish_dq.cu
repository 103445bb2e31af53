#include "kernels/cuda/attention/score_mod/head_terms.cuh"
#include "kernels/cuda/attention/sm80/launchers.h"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/device/sm80/mma.cuh"

namespace fulmen::kernels::sm80 {
namespace {

constexpr int kStrip = 32;

struct FinishArguments {
  AttentionProblem problem;
  ScoreModParams mod_params;
  cuda::PaddedRows rows;
  const float* sums;
  int columns;
  cuda::RowSink dq;
};

/// A block takes one block of rows of one head, and each warp 16 of them. They go last to first,
/// which finds the latest sums still in L2.
template <typename T>
__global__ void finish_dq_kernel(const __grid_constant__ FinishArguments arguments) {
  const auto& [problem, mod_params, rows, all_sums, columns, dq] = arguments;
  const int item = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = item % problem.heads;
  const int block = item / problem.heads;
  const int first = static_cast<int>(threadIdx.x / 32) * 16;
  const cuda::PaddedRows::Place place = rows.find(problem, block);
  const Sequence& sequence = place.sequence;
  const int row = place.row + first;
  if (row >= sequence.q_len) return;
  const int kv_head = head / (problem.heads / problem.kv_heads);
  const float factor = cuda::ResultFactors::of(problem, mod_params, place.index, kv_head).scores;
  const float* sums = all_sums + (rows.start(head, block) + first) * columns + cuda::lane_index();
  for (int column = 0; column < problem.head_dim; column += kStrip) {
    Accumulator<kStrip> tile;
#pragma unroll
    for (int i = 0; i < tile.kSize; ++i) tile[i] = __ldcs(sums + 16 * column + 32 * i) * factor;
    cuda::store_rows<T>(
        tile, dq, {sequence.batch, sequence.q_start + row, head, sequence.q_len - row, column});
  }
}

}  // namespace

void finish_dq(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
               const cuda::PaddedRows& rows, const float* sums, int columns,
               const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const FinishArguments arguments{problem, mod_params, rows,
                                  sums,    columns,    {params.dq, problem.head_dim}};
  const cuda::Grid grid{rows.idle_block() * problem.heads, 2 * rows.block_rows()};
  if (params.q.dtype == DType::kFloat16) {
    cuda::launch_kernel<finish_dq_kernel<__half>>(arguments, grid, launch, "attention_backward");
  } else {
    cuda::launch_kernel<finish_dq_kernel<__nv_bfloat16>>(arguments, grid, launch,
                                                         "attention_backward");
  }
}

}  // namespace fulmen::kernels::sm80

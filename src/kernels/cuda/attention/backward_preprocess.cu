#include "kernels/cuda/attention/backward_preprocess.h"

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/attention/backward_softmax.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/fragment_layout.h"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerRow = 8;
constexpr int kPreparedRows = kThreads / kLanesPerRow;

struct PrepareArguments {
  AttentionProblem problem;
  HeadTensor out, dout;
  RowTensor lse, dlse;
  QueryStatistics statistics;
  float* dq_sums;
  int sum_columns;
  int value_dim;
  bool wide;  ///< Whether both tensors have 16 bits, and can be read 16 bytes at a time.
};

/// This lane's share of out . dout for one row.
template <typename T, int kWidest>
FULMEN_DEVICE float partial_dot(const PrepareArguments& arguments, int batch, int row, int head) {
  const int lane = static_cast<int>(threadIdx.x % kLanesPerRow);
  const int head_dim = arguments.value_dim;
  const HeadTensor& out = arguments.out;
  const T* dout = arguments.dout.at<T>(batch, row, head);
  float sum = 0.0F;
  if (!arguments.wide) {
    const std::int64_t out_start = out.offset(batch, row, head);
    const std::int64_t dout_start = arguments.dout.offset(batch, row, head);
#pragma unroll 4
    for (int d = lane; d < head_dim; d += kLanesPerRow) {
      sum += load_float(out.data, out.dtype, out_start + d * out.dim_stride) *
             load_float(arguments.dout.data, arguments.dout.dtype, dout_start + d);
    }
    return sum;
  }
  constexpr int kChunks = kWidest / 8 / kLanesPerRow;
  uint4 left[kChunks] = {}, right[kChunks] = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int chunk = i * kLanesPerRow + lane;
    if (8 * chunk >= head_dim) continue;
    left[i] = __ldcs(reinterpret_cast<const uint4*>(out.at<T>(batch, row, head)) + chunk);
    right[i] = reinterpret_cast<const uint4*>(dout)[chunk];
  }
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (8 * i * kLanesPerRow >= head_dim) break;
    sum += dot_of_chunks<T>(left[i], right[i]);
  }
  return sum;
}

/// A block takes 32 padded rows of one head. They go last to first, so that the rows that the next
/// kernel starts with are still in L2.
template <typename T, int kWidest>
__global__ void __launch_bounds__(kThreads)
    prepare_rows_kernel(const __grid_constant__ PrepareArguments arguments) {
  pdl_trigger();
  pdl_wait();
  const AttentionProblem& problem = arguments.problem;
  const PaddedRows& rows = arguments.statistics.rows;
  const int item = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = item % problem.heads;
  const int items = rows.block_rows() / kPreparedRows;
  const int block = item / problem.heads / items;
  const int first = item / problem.heads % items * kPreparedRows;
  const std::int64_t start = rows.start(head, block) + first;

  auto* sums = reinterpret_cast<float4*>(arguments.dq_sums + start * arguments.sum_columns);
  for (unsigned i = threadIdx.x; i < kPreparedRows * arguments.sum_columns / 4; i += kThreads) {
    sums[i] = {};
  }

  const auto [sequence, index, block_row] = rows.find(problem, block);
  const int own = static_cast<int>(threadIdx.x / kLanesPerRow);
  const int query = block_row + first + own;
  const int row = sequence.q_start + query;
  float lse = -kInfinity;
  float delta = 0.0F;
  if (query < sequence.q_len && !sequence.keys_seen_by_any({query, query + 1}).empty()) {
    lse = arguments.lse.at(sequence.batch, row, head);
    delta = partial_dot<T, kWidest>(arguments, sequence.batch, row, head);
  }
  delta = quad_sum(delta);
  delta += __shfl_xor_sync(kWholeWarp, delta, 4);
  if (threadIdx.x % kLanesPerRow != 0) return;

  const bool empty = lse == -kInfinity;
  if (!empty && arguments.dlse.data != nullptr) {
    delta -= arguments.dlse.at(sequence.batch, row, head);
  }
  arguments.statistics.lse[start + lane_order(own)] = empty ? kInfinity : lse;
  arguments.statistics.delta[start + lane_order(own)] = empty ? 0.0F : delta;
}

constexpr const char* kWhat = "attention_backward";

template <typename T>
void launch_prepare(const PrepareArguments& arguments, Grid grid, const Launch& launch) {
  if (arguments.value_dim <= kMaxHeadDim) {
    launch_kernel<prepare_rows_kernel<T, kMaxHeadDim>>(arguments, grid, launch, kWhat);
  } else {
    launch_kernel<prepare_rows_kernel<T, kMaxWideHeadDim>>(arguments, grid, launch, kWhat);
  }
}

}  // namespace

void prepare_queries(const AttentionBackwardParams& params, int value_dim,
                     const QueryStatistics& statistics, float* dq_sums, int sum_columns,
                     const Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const bool wide = is_plain_16_bit(params.out, query_shape(problem, value_dim));
  const PrepareArguments arguments{problem,    params.out, params.dout, params.lse, params.dlse,
                                   statistics, dq_sums,    sum_columns, value_dim,  wide};
  const PaddedRows& rows = statistics.rows;
  const Grid grid{rows.blocks() * (rows.block_rows() / kPreparedRows) * problem.heads, kThreads};
  if (params.q.dtype == DType::kFloat16) {
    launch_prepare<__half>(arguments, grid, launch);
  } else {
    launch_prepare<__nv_bfloat16>(arguments, grid, launch);
  }
}

}  // namespace fulmen::kernels::cuda

#include "kernels/cuda/sm90/backward_ends.h"

#include "kernels/cuda/common/store_rows.cuh"
#include "kernels/cuda/sm90/backward_dkv_layout.cuh"
#include "kernels/cuda/sm90/launch.cuh"
#include "kernels/cuda/sm90/sm90.h"

namespace fulmen::kernels::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerRow = 8;
constexpr int kPreparedRows = kThreads / kLanesPerRow;

FULMEN_DEVICE void follow_previous_kernel() {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
}

struct PrepareArguments {
  AttentionProblem problem;
  HeadTensor out, dout;
  RowTensor lse, dlse;
  cuda::QueryStatistics statistics;
  float* dq_sums;
  int sum_columns;
  bool wide;  ///< Whether both tensors can be read 16 bytes at a time.
};

/// This lane's share of out . dout for one row.
template <typename T>
FULMEN_DEVICE float partial_dot(const PrepareArguments& arguments, int batch, int row, int head) {
  const int lane = static_cast<int>(threadIdx.x % kLanesPerRow);
  const int head_dim = arguments.problem.head_dim;
  const HeadTensor& out = arguments.out;
  const T* dout = arguments.dout.at<T>(batch, row, head);
  float sum = 0.0F;
  if (!arguments.wide) {
    for (int d = lane; d < head_dim; d += kLanesPerRow) {
      const float value = out.dtype == DType::kFloat32
                              ? out.at<float>(batch, row, head)[d * out.dim_stride]
                              : static_cast<float>(out.at<T>(batch, row, head)[d * out.dim_stride]);
      sum += value * static_cast<float>(dout[d]);
    }
    return sum;
  }
  constexpr int kChunks = kMaxHeadDim / 8 / kLanesPerRow;
  uint4 left[kChunks] = {}, right[kChunks] = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int chunk = i * kLanesPerRow + lane;
    if (8 * chunk >= head_dim) continue;
    left[i] = __ldcs(reinterpret_cast<const uint4*>(out.at<T>(batch, row, head)) + chunk);
    right[i] = reinterpret_cast<const uint4*>(dout)[chunk];
  }
  const auto add = [&](std::uint32_t a, std::uint32_t b) {
    const float2 x = cuda::unpack_pair<T>(a);
    const float2 y = cuda::unpack_pair<T>(b);
    sum += x.x * y.x + x.y * y.y;
  };
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (8 * i * kLanesPerRow >= head_dim) break;
    add(left[i].x, right[i].x);
    add(left[i].y, right[i].y);
    add(left[i].z, right[i].z);
    add(left[i].w, right[i].w);
  }
  return sum;
}

/// A block takes 32 padded rows of one head. They go last to first, so that the rows that the next
/// kernel starts with are still in L2.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ PrepareArguments arguments) {
  follow_previous_kernel();
  const AttentionProblem& problem = arguments.problem;
  const cuda::PaddedRows& rows = arguments.statistics.rows;
  const int item = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = item % problem.heads;
  const int pieces = rows.block_rows() / kPreparedRows;
  const int block = item / problem.heads / pieces;
  const int first = item / problem.heads % pieces * kPreparedRows;
  const std::int64_t start = rows.start(head, block) + first;

  auto* sums = reinterpret_cast<float4*>(arguments.dq_sums + start * arguments.sum_columns);
  for (unsigned i = threadIdx.x; i < kPreparedRows * arguments.sum_columns / 4; i += kThreads) {
    sums[i] = {};
  }

  const auto [sequence, block_row] = rows.find(problem, block);
  const int own = static_cast<int>(threadIdx.x / kLanesPerRow);
  const int query = block_row + first + own;
  const int row = sequence.q_start + query;
  float lse = -cuda::kInfinity;
  float delta = 0.0F;
  if (query < sequence.q_len && !sequence.keys_seen_by_any({query, query + 1}).empty()) {
    lse = arguments.lse.at(sequence.batch, row, head);
    delta = partial_dot<T>(arguments, sequence.batch, row, head);
  }
  delta = cuda::quad_sum(delta);
  delta += __shfl_xor_sync(cuda::kWholeWarp, delta, 4);
  if (threadIdx.x % kLanesPerRow != 0) return;

  const bool empty = lse == -cuda::kInfinity;
  if (!empty && arguments.dlse.data != nullptr) {
    delta -= arguments.dlse.at(sequence.batch, row, head);
  }
  arguments.statistics.lse[start + cuda::lane_order(own)] = empty ? cuda::kInfinity : lse;
  arguments.statistics.delta[start + cuda::lane_order(own)] = empty ? 0.0F : delta;
}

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
  follow_previous_kernel();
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

  const auto [sequence, block_row] = arguments.rows.find(problem, block);
  const int row = block_row + warp % 4 * 16 + warp / 4 * (arguments.rows.block_rows() - 64);
  cuda::store_rows<T>(tile, arguments.dq,
                      {sequence.batch, sequence.q_start + row, head, sequence.q_len - row,
                       warp / 4 * (arguments.sum_columns - DqPart::kColumns)});
}

struct SplitArguments {
  const float* parts;
  int splits;
  HeadTensor target;
  HeadShape shape;
};

/// A warp takes one vector at a time.
__global__ void __launch_bounds__(kThreads)
    add_splits_kernel(const __grid_constant__ SplitArguments arguments) {
  follow_previous_kernel();
  const auto& [parts, splits, target, shape] = arguments;
  const std::int64_t vectors = std::int64_t{shape.batch} * shape.rows * shape.heads;
  for (std::int64_t vector = (blockIdx.x * kThreads + threadIdx.x) / 32; vector < vectors;
       vector += gridDim.x * kThreads / 32) {
    const std::int64_t token = vector / shape.heads;
    const std::int64_t start = token / shape.rows * target.batch_stride +
                               token % shape.rows * target.row_stride +
                               vector % shape.heads * target.head_stride;
    for (int d = cuda::lane_index(); d < shape.head_dim; d += 32) {
      float sum = 0.0F;
#pragma unroll 4
      for (int split = 0; split < splits; ++split) {
        sum += parts[(vector * splits + split) * shape.head_dim + d];
      }
      const std::int64_t at = start + d * target.dim_stride;
      if (target.dtype == DType::kFloat32) {
        static_cast<float*>(target.data)[at] = sum;
      } else if (target.dtype == DType::kFloat16) {
        static_cast<__half*>(target.data)[at] = sum;
      } else {
        static_cast<__nv_bfloat16*>(target.data)[at] = sum;
      }
    }
  }
}

constexpr const char* kWhat = "attention_backward";

}  // namespace

void prepare_queries(const AttentionBackwardParams& params, const cuda::QueryStatistics& statistics,
                     float* dq_sums, int sum_columns, const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const bool wide = problem.head_dim % 8 == 0 && addressable(params.out, query_shape(problem));
  const PrepareArguments arguments{problem,    params.out, params.dout, params.lse, params.dlse,
                                   statistics, dq_sums,    sum_columns, wide};
  const cuda::PaddedRows& rows = statistics.rows;
  const Grid grid{rows.blocks() * (rows.block_rows() / kPreparedRows) * problem.heads, kThreads};
  if (params.q.dtype == DType::kFloat16) {
    launch_kernel<prepare_kernel<__half>>(arguments, grid, launch, kWhat);
  } else {
    launch_kernel<prepare_kernel<__nv_bfloat16>>(arguments, grid, launch, kWhat);
  }
}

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

void add_splits(const float* parts, int splits, const HeadTensor& target, const HeadShape& shape,
                const cuda::Launch& launch) {
  const std::int64_t threads = std::int64_t{shape.batch} * shape.rows * shape.heads * 32;
  if (threads == 0) return;
  const auto blocks =
      lesser<std::int64_t>(ceil_div<std::int64_t>(threads, kThreads), 8 * launch.multiprocessors);
  launch_kernel<add_splits_kernel>(SplitArguments{parts, splits, target, shape},
                                   {static_cast<int>(blocks), kThreads}, launch, kWhat);
}

}  // namespace fulmen::kernels::sm90

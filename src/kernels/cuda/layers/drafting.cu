#include "kernels/cuda/layers/drafting.h"

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/layers/block_search.cuh"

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

/// The classes of a block, whose logits are neighbours in a sector of 32 bytes.
constexpr int kBlockClasses = 8;

/// The block finds the best token of each of its classes, and then two warps score each.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    rescore_kernel(const __grid_constant__ RescoreParams params) {
  constexpr int kClasses = RescoreParams::kClasses;
  constexpr int kMembers = kThreads / kBlockClasses;
  constexpr int kRun = sizeof(uint4) / sizeof(T);
  struct alignas(uint4) Run {
    T at[kRun];
  };
  __shared__ Mass ranks[kThreads];
  __shared__ float sums[kThreads / 32];
  const auto thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.x) / (kClasses / kBlockClasses);
  const int first_class = static_cast<int>(blockIdx.x) % (kClasses / kBlockClasses) * kBlockClasses;
  pdl_trigger();
  pdl_wait();

  Mass best = 0;
#pragma unroll 8
  for (int token = thread / kBlockClasses * kClasses + first_class + thread % kBlockClasses;
       token < params.tokens; token += kMembers * kClasses) {
    best = max(best, Rank::of(token, float_at(params.logits, row, token)).bits);
  }
  ranks[thread % kBlockClasses * kMembers + thread / kBlockClasses] = best;
  __syncthreads();
  best = max(ranks[thread], ranks[thread ^ 32]);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    best = max(best, __shfl_xor_sync(kWholeWarp, best, distance));

  const int token = best != 0 ? Rank{best}.index() : 0;
  const auto runs = [](const Matrix& matrix, int index) {
    return reinterpret_cast<const Run*>(static_cast<const T*>(matrix.data) +
                                        matrix.offset(0, index, 0));
  };
  float sum = 0;
#pragma unroll 5
  for (int i = thread % kMembers; i < params.columns / kRun; i += kMembers) {
    const Run state = runs(params.states, row)[i];
    const Run weights = runs(params.weight, token)[i];
#pragma unroll
    for (int j = 0; j < kRun; ++j)
      sum = fmaf(static_cast<float>(state.at[j]), static_cast<float>(weights.at[j]), sum);
  }
  sum = warp_fold(sum, plus<float>);
  if (lane_index() == 0) sums[thread / 32] = sum;
  __syncthreads();
  if (thread % kMembers == 0 && best != 0)
    float_at(params.logits, row, token) = sum + sums[thread / 32 + 1];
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

void rescore_logits(const RescoreParams& params, const Launch& launch) {
  const auto run = params.weight.dtype == DType::kFloat32
                       ? launch_kernel<rescore_kernel<float>, RescoreParams>
                   : params.weight.dtype == DType::kFloat16
                       ? launch_kernel<rescore_kernel<__half>, RescoreParams>
                       : launch_kernel<rescore_kernel<__nv_bfloat16>, RescoreParams>;
  run(params, {params.rows * RescoreParams::kClasses / kBlockClasses, kThreads}, launch,
      "rescore_logits");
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

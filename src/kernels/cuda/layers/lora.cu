// LoRA's shrink and expand. A block takes a task, and a warp multiplies the tile's 16 tokens by 8
// rows of weights at a time, 16 deep.
//
// A sum doesn't care how its depth is numbered, as long as both factors agree. So lane l takes four
// neighbouring elements of row l / 4, from 4 (l % 4) on, straight from global memory, and no
// weight goes through shared memory. Both kernels ask for their weights before they wait for the
// kernel before them, which hides the trip to memory behind the layer's own GEMM.
#include "kernels/cuda/layers/lora.h"

#include <type_traits>

#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/matrix.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kDepth = 16;
constexpr int kWarpColumns = 32;
static_assert(LoraParams::kTaskColumns == kWarps * kWarpColumns);
static_assert(LoraTile::kTokens * LoraParams::kTaskRanks == kThreads);

/// Four elements of a factor, for tensor cores.
template <typename T>
struct Four {
  uint2 pairs;

  /// Zeros unless `count`, which is how many are left of the row, is positive.
  static FULMEN_DEVICE Four load(const Matrix& matrix, std::int64_t index, int count) {
    if (count <= 0) return {};
    return {*reinterpret_cast<const uint2*>(static_cast<const T*>(matrix.data) + index)};
  }
  static FULMEN_DEVICE Four of(float4 x) {
    return {{pack_pair<T>(x.x, x.y), pack_pair<T>(x.z, x.w)}};
  }
  /// Adds the rows l / 4 and l / 4 + 8 of the columns 2 (l % 4) and the next to four `sums`.
  static FULMEN_DEVICE void multiply(float* sums, const Four (&left)[2], Four right) {
    mma<T>(sums, {{left[0].pairs.x, left[1].pairs.x, left[0].pairs.y, left[1].pairs.y}},
           right.pairs.x, right.pairs.y);
  }
};

/// The same for any dtype and alignment, by shuffles.
template <>
struct Four<float> {
  float at[4];

  static FULMEN_DEVICE Four load(const Matrix& matrix, std::int64_t index, int count) {
    Four four{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) four.at[i] = load_float(matrix.data, matrix.dtype, index + i);
    }
    return four;
  }
  static FULMEN_DEVICE Four of(float4 x) { return {{x.x, x.y, x.z, x.w}}; }
  static FULMEN_DEVICE void multiply(float* sums, const Four (&left)[2], Four right) {
    const int lane = lane_index();
#pragma unroll 1
    for (int part = 0; part < 4; ++part) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int sum = 0; sum < 4; ++sum) {
          const float a = __shfl_sync(kWholeWarp, left[sum / 2].at[i], lane / 4 * 4 + part);
          const float b = __shfl_sync(kWholeWarp, right.at[i], (lane % 4 * 2 + sum % 2) * 4 + part);
          sums[sum] = fmaf(a, b, sums[sum]);
        }
      }
    }
  }
};

/// What a GPU without products of T takes in its place.
template <typename T>
using FourOf = Four<std::conditional_t<has_products<T>(), T, float>>;

/// Each warp sums an eighth of the split, and then each thread adds up one result.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    lora_shrink_kernel(const __grid_constant__ LoraParams params) {
  using Factor = FourOf<T>;
  constexpr int kSteps = LoraParams::kSplitInputs / kWarps / kDepth;
  __shared__ float partial[kWarps][LoraTile::kTokens][LoraParams::kTaskRanks];
  pdl_trigger();
  const LoraParams::ShrinkTask task = params.shrink_task(static_cast<int>(blockIdx.x));
  const LoraTile& tile = params.tiles[task.tile];
  const int ranks = params.term(tile.slot, task.segment).rank - task.first_rank;
  // A kernel that ended without waiting would let the next one overtake the one before.
  if (ranks <= 0) return pdl_wait();

  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / 32;
  const int row = lane_index() / 4;
  const int first =
      task.split * LoraParams::kSplitInputs + warp * kSteps * kDepth + lane_index() % 4 * 4;
  const auto load_steps = [&](const Matrix& matrix, std::int64_t start, bool exists, int half,
                              Factor(&to)[kSteps][2]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int input = first + step * kDepth;
      to[step][half] =
          Factor::load(matrix, start + input, exists ? params.shape.inputs - input : 0);
    }
  };
  Factor a[kSteps][2];
  Factor x[kSteps][2];
  const int tokens[2] = {tile.tokens[row], tile.tokens[row + 8]};
  const int own_token = tile.tokens[thread / LoraParams::kTaskRanks];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int rank = row + 8 * half;
    load_steps(params.weights, params.a_row(tile.slot, task.segment, task.first_rank + rank),
               rank < ranks, half, a);
  }
  pdl_wait();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    load_steps(params.x, params.x.offset(0, tokens[half], 0), tokens[half] >= 0, half, x);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) Factor::multiply(sums, x[step], a[step][half]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      partial[warp][row + i / 2 * 8][8 * half + lane_index() % 4 * 2 + i % 2] = sums[i];
    }
  }
  __syncthreads();
  const int rank = thread % LoraParams::kTaskRanks;
  if (own_token < 0 || rank >= ranks) return;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) total += partial[i][thread / LoraParams::kTaskRanks][rank];
  params.shrunk_at(task.split, own_token, task.segment)[task.first_rank + rank] = total;
}

/// One rank of a token's A x, summed over the splits.
FULMEN_DEVICE float shrunk_sum(const LoraParams& params, int token, int segment, int rank) {
  constexpr int kInFlight = 8;
  const float* part = params.shrunk_at(0, token, segment) + rank;
  const std::int64_t stride = params.shrunk_at(1, 0, 0) - params.shrunk;
  float sum = 0;
#pragma unroll 1
  for (int left = params.splits(); left > 0; left -= kInFlight) {
    float parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, part += stride) parts[i] = i < left ? *part : 0;
#pragma unroll
    for (const float each : parts) sum += each;
  }
  return sum;
}

FULMEN_DEVICE HeadTensor tensor_of(const Matrix& matrix) {
  return {matrix.data, 0, matrix.row_stride, 0, 1, matrix.dtype};
}

/// A warp takes 32 columns of `out`. For 16 ranks at a time, each thread first sums one element of
/// A x for all warps.
template <typename T, int kHalves>
__global__ void __launch_bounds__(kThreads, kHalves == 1 && sizeof(T) == 2 ? 3 : 2)
    lora_expand_kernel(const __grid_constant__ LoraParams params) {
  using Factor = FourOf<T>;
  __shared__ float4 shrunk[kHalves][LoraTile::kTokens][kDepth / 4];
  pdl_trigger();
  const LoraParams::ExpandTask task = params.expand_task(static_cast<int>(blockIdx.x));
  const LoraTile& tile = params.tiles[task.tile];
  // The first tile's blocks wait in any case, so the next kernel can't overtake the one before.
  if (task.tile > 0 && tile.tokens[0] < 0) return;
  const int slot = tile.slot;
  const int thread = static_cast<int>(threadIdx.x);
  const int offset = thread / 32 * kWarpColumns;
  const int row = lane_index() / 4;
  const int tokens[2] = {tile.tokens[row], tile.tokens[row + 8]};
  const int own_token = tile.tokens[thread / kDepth];
  LoraTerm terms[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    terms[half] = params.term(slot, params.in_half(task, half).segment);
  }
  Factor b[kHalves][4];
  const auto load_b = [&](int start) {
    const int rank = start + lane_index() % 4 * 4;
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i) {
      const LoraParams::ExpandTask own = params.in_half(task, i / 4);
      const int column = own.columns.begin + offset + lora_warp_column(i % 4, row);
      const int ranks = terms[i / 4].rank;
      b[i / 4][i % 4] =
          Factor::load(params.weights, params.b_row(slot, own.segment, ranks, column) + rank,
                       column < own.columns.end ? ranks - rank : 0);
    }
  };
  load_b(0);
  pdl_wait();
  if (params.activation == Activation::kNone && terms[0].rank == 0) return;

  const auto place = [&](Range columns, int token) -> chunks::Place {
    const int first = columns.begin + offset + lane_index() % 4 * chunks::kSize;
    const int count = token < 0 ? 0 : clamped(columns.end - first, 0, int{chunks::kSize});
    return {0, max(token, 0), 0, first, count, 1, 0};
  };
  chunks::Bits bits[kHalves][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i) {
    const chunks::Place own = place(params.in_half(task, i / 2).columns, tokens[i % 2]);
    if (own.count > 0) bits[i / 2][i % 2] = chunks::load(tensor_of(params.sums), own);
  }
  float sums[kHalves][4][4] = {};
#pragma unroll 1
  for (int start = 0; start < max(terms[0].rank, terms[kHalves - 1].rank); start += kDepth) {
    if (start > 0) {
      load_b(start);
      __syncthreads();
    }
    const int rank = start + thread % kDepth;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const bool exists = own_token >= 0 && rank < terms[half].rank;
      reinterpret_cast<float*>(shrunk[half])[thread] =
          exists ? shrunk_sum(params, own_token, params.in_half(task, half).segment, rank) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Factor left[2] = {Factor::of(shrunk[half][row][lane_index() % 4]),
                              Factor::of(shrunk[half][row + 8][lane_index() % 4])};
#pragma unroll
      for (int part = 0; part < 4; ++part) Factor::multiply(sums[half][part], left, b[half][part]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const chunks::Place own = place(task.columns, tokens[i]);
    if (own.count == 0) continue;
    chunks::Values values[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      values[half] = chunks::to_float(bits[half][i], params.sums.dtype);
      if (terms[half].rank == 0) continue;
#pragma unroll
      for (int j = 0; j < chunks::kSize; ++j) {
        float& value = values[half].at[j];
        value = fmaf(terms[half].scale, sums[half][j / 2][2 * i + j % 2], value);
      }
    }
    float(&x)[chunks::kSize] = values[0].at;
    activate(params.activation, x);
    if constexpr (kHalves == 2) {
#pragma unroll
      for (int j = 0; j < chunks::kSize; ++j) x[j] = __fmul_rn(x[j], values[1].at[j]);
    }
    chunks::store(tensor_of(params.out), own, values[0]);
  }
}

template <typename T>
void launch_both(const LoraParams& params, const Launch& launch) {
  launch_kernel<lora_shrink_kernel<T>>(params, {params.shrink_tasks(), kThreads}, launch, "lora");
  const auto expand = params.halves() == 2 ? launch_kernel<lora_expand_kernel<T, 2>, LoraParams>
                                           : launch_kernel<lora_expand_kernel<T, 1>, LoraParams>;
  expand(params, {params.expand_tasks(), kThreads}, launch, "lora");
}

}  // namespace

void lora(const LoraParams& params, const Launch& launch) {
  const bool is_aligned = lies_in_runs(params.x, params.shape.inputs, kLoraRankUnit) &&
                          lies_in_runs(params.weights, 0, kLoraRankUnit);
  if (!is_aligned || params.x.dtype == DType::kFloat32) return launch_both<float>(params, launch);
  if (params.x.dtype == DType::kFloat16) return launch_both<__half>(params, launch);
  launch_both<__nv_bfloat16>(params, launch);
}

}  // namespace fulmen::kernels::cuda

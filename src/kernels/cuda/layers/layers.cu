// Embeddings, norms and scalings. A block takes a row, and a thread chunks of eight elements of it.
// The block's size follows from the row's length alone, so a row's bits don't depend on the batch.
#include "kernels/cuda/layers/layers.h"

#include <limits>

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/fp4.h"

namespace fulmen::kernels::cuda {
namespace {

using chunks::Bits;
using chunks::kSize;
using chunks::Values;

constexpr int kMostThreads = 1024;

int threads_for(int columns) { return min(round_up(ceil_div(columns, kSize), 32), kMostThreads); }

/// Up to eight columns of a row. Those past its end read as zeros.
template <bool kWhole = false>
class Chunk {
 public:
  FULMEN_DEVICE Chunk(int batch, int row, int first, int columns)
      : place_{batch, row, 0, first, clamped(columns - first, 0, int{kSize}), 1, 0} {}

  FULMEN_DEVICE int count() const { return place_.count; }

  /// An absent matrix reads as zeros too.
  FULMEN_DEVICE Bits fetch(const Matrix& matrix) const {
    return matrix.data != nullptr ? chunks::load<kWhole>(tensor_of(matrix), place_) : Bits{};
  }
  FULMEN_DEVICE void prefetch(const Matrix& matrix) const {
    if (count() == 0) return;
    prefetch_at(static_cast<const char*>(matrix.data) +
                matrix.offset(place_.batch, place_.row, place_.first) * size_of(matrix.dtype));
  }
  FULMEN_DEVICE void write(const Matrix& matrix, const Values& values) const {
    chunks::store<kWhole>(tensor_of(matrix), place_, values);
  }

 private:
  static FULMEN_DEVICE HeadTensor tensor_of(const Matrix& matrix) {
    const std::int64_t step = kWhole ? 1 : matrix.column_stride;
    return {matrix.data, matrix.batch_stride, matrix.row_stride, 0, step, matrix.dtype};
  }

  chunks::Place place_;
};

/// a + scale * b
template <bool kWhole>
FULMEN_DEVICE Values sum_of(const Matrix& a, Chunk<kWhole> in_a, const Matrix& b,
                            Chunk<kWhole> in_b, float scale) {
  const Bits first = in_a.fetch(a);
  const Bits second = in_b.fetch(b);
  Values sum = chunks::to_float(first, a.dtype);
  const Values addend = chunks::to_float(second, b.dtype);
#pragma unroll
  for (int i = 0; i < kSize; ++i) sum.at[i] = fmaf(scale, addend.at[i], sum.at[i]);
  return sum;
}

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
    of_row(row).write(params.out, sum_of(params.positions.table, of_row(position),
                                         params.tokens.table, of_row(token), params.scale));
  }
}

using WarpResults = float[kMostThreads / 32];

/// For a `fold` to which 0 is neutral. Each call needs `results` of its own.
template <typename Fold>
FULMEN_DEVICE float block_fold(float x, WarpResults& results, Fold fold) {
  x = warp_fold(x, fold);
  if (lane_index() == 0) results[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_fold(threadIdx.x % 32 < blockDim.x / 32 ? results[lane_index()] : 0.0F, fold);
}

constexpr int kTeamsThreads = 256;

/// The bits that a block would give.
template <int kTeam>
FULMEN_DEVICE float team_sum(float x) {
#pragma unroll
  for (int distance = kTeam / 2; distance > 0; distance /= 2)
    x += __shfl_xor_sync(kWholeWarp, x, distance);
  return x;
}

FULMEN_DEVICE float rounded_to(DType dtype, float x) {
  if (dtype == DType::kBFloat16) return __bfloat162float(__float2bfloat16_rn(x));
  return dtype == DType::kFloat16 ? __half2float(__float2half_rn(x)) : x;
}

/// Gives the bits that `quantize` would give for `out`. Each thread has a chunk of it, or zeros.
FULMEN_DEVICE void write_fp8(const NormParams& params, int row, Values x, WarpResults& results) {
  float top = 0;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    x.at[i] = rounded_to(params.out.dtype, x.at[i]);
    top = fp4::larger_magnitude(top, x.at[i]);
  }
  top = block_fold(top, results, fp4::larger_magnitude);
  const float scale = top == 0 ? 1.0F : max(top / 448.0F, std::numeric_limits<float>::min());
  if (threadIdx.x == 0) params.fp8_scales[row] = scale;
  const int first = static_cast<int>(threadIdx.x) * kSize;
  if (first >= params.columns) return;
  std::uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kSize; i += 2) {
    words[i / 4] |= pack_fp8_pair(x.at[i] / scale, x.at[i + 1] / scale) << i % 4 * 8;
  }
  static_cast<uint2*>(params.fp8.data)[params.fp8.offset(0, row, first) / kSize] = {words[0],
                                                                                    words[1]};
}

/// A thread's first chunk stays in registers. Its others are read again in each pass. With kWhole
/// it has no others. With a `kTeam` of lanes for each row, as suits heads, a block takes several
/// rows.
template <bool kWhole, int kTeam = 1>
__global__ void __launch_bounds__(kMostThreads)
    norm_kernel(const __grid_constant__ NormParams params) {
  __shared__ WarpResults sums[3];
  constexpr bool kInTeams = kTeam > 1;
  const int thread = static_cast<int>(threadIdx.x);
  const int block = static_cast<int>(blockIdx.x);
  const int index = kInTeams ? block * (kTeamsThreads / kTeam) + thread / kTeam : block;
  const int batch = index / params.rows;
  const int row = index % params.rows;
  const int own = (kInTeams ? thread % kTeam : thread) * kSize;
  const int columns = kInTeams && batch >= params.batch ? 0 : params.columns;
  const auto row_sum = [](float x, WarpResults& results) {
    return kInTeams ? team_sum<kTeam>(x) : block_fold(x, results, plus<float>);
  };
  const auto of_x = [&](int first) { return Chunk<kWhole>(batch, row, first, columns); };
  const auto of_vector = [&](int first) { return Chunk<kWhole>(0, row, first, columns); };
  const auto read = [&](int first) {
    Values sum = sum_of(params.x, of_x(first), params.addend, of_x(first), params.addend_scale);
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum.at[i] = __fmul_rn(sum.at[i], params.sum_scale);
    return sum;
  };

  pdl_trigger();
  Bits weight = of_vector(own).fetch(params.weight);
  Bits bias = of_vector(own).fetch(params.bias);
  // The weights read since x was last used may have pushed it out of L2.
  of_x(own).prefetch(params.x);
  pdl_wait();
  const Values held = read(own);
  const auto for_each_chunk = [&](const auto& visit) {
    if constexpr (kWhole) {
      if (own < columns) visit(own, held);
    } else {
#pragma unroll 1
      for (int first = own; first < columns; first += static_cast<int>(blockDim.x) * kSize) {
        visit(first, first == own ? held : read(first));
      }
    }
  };

  float mean = 0.0F;
  if (params.centered) {
    for_each_chunk([&](int, const Values& x) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) mean += x.at[i];
    });
    mean = row_sum(mean, sums[0]) / static_cast<float>(columns);
  }
  float squares = 0.0F;
  for_each_chunk([&](int first, const Values& x) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (kWhole || i < of_x(first).count()) squares += (x.at[i] - mean) * (x.at[i] - mean);
    }
  });
  const float factor =
      rsqrtf(row_sum(squares, sums[1]) / static_cast<float>(columns) + params.epsilon);

  Values result{};
  for_each_chunk([&](int first, Values x) {
    if (first != own) {
      weight = of_vector(first).fetch(params.weight);
      bias = of_vector(first).fetch(params.bias);
    }
    if (params.addend.data != nullptr) of_x(first).write(params.x, x);
    const Values scale = chunks::to_float(weight, params.weight.dtype);
    const Values shift = chunks::to_float(bias, params.bias.dtype);
    if (params.weight.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        x.at[i] = (x.at[i] - mean) * factor * scale.at[i] + shift.at[i];
    }
    of_x(first).write(params.out, x);
    result = x;
  });
  if (kWhole && !kInTeams && params.fp8.data != nullptr) write_fp8(params, row, result, sums[2]);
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
  Values x = chunks::to_float(chunk.fetch(params.x), params.x.dtype);
  const Values addend = chunks::to_float(chunk.fetch(params.addend), params.addend.dtype);
  const Values gates = chunks::to_float(chunk.fetch(params.gates), params.gates.dtype);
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
    const Values cos = chunks::to_float(angles.fetch(params.cos), params.cos.dtype);
    const Values sin = chunks::to_float(angles.fetch(params.sin), params.sin.dtype);
    Values a = chunks::to_float(low.fetch(params.x), params.x.dtype);
    Values b = chunks::to_float(high.fetch(params.x), params.x.dtype);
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

bool norm_holds_rows(const NormParams& params) {
  bool whole = params.columns <= kMostThreads * kSize;
  for (const Matrix& matrix :
       {params.x, params.addend, params.weight, params.bias, params.out, params.fp8}) {
    whole &= matrix.data == nullptr || lies_in_runs(matrix, params.columns, kSize);
  }
  return whole;
}

void norm(const NormParams& params, const Launch& launch) {
  const int rows = params.batch * params.rows;
  const bool is_whole = norm_holds_rows(params);
  if (is_whole && params.columns <= 32 * kSize && params.fp8.data == nullptr) {
    const int team = params.columns <= 16 * kSize ? 16 : 32;
    const auto run = team == 16 ? launch_kernel<norm_kernel<true, 16>, NormParams>
                                : launch_kernel<norm_kernel<true, 32>, NormParams>;
    return run(params, {ceil_div(rows, kTeamsThreads / team), kTeamsThreads}, launch,
               "add_and_norm");
  }
  const auto run = is_whole ? launch_kernel<norm_kernel<true>, NormParams>
                            : launch_kernel<norm_kernel<false>, NormParams>;
  run(params, {rows, threads_for(params.columns)}, launch, "add_and_norm");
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

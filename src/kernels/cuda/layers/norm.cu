// Norms, with the sums, gates and rounding that come just before or after them.
#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/layers/layers.h"
#include "kernels/cuda/layers/rms.cuh"
#include "kernels/cuda/layers/row_chunk.cuh"
#include "kernels/fp4.h"

namespace fulmen::kernels::cuda {
namespace {

using namespace rows;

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

/// Gives the bits that `quantize` would give for a row of that dtype. Each thread has a chunk of
/// it, or zeros.
FULMEN_DEVICE void write_fp8(const Fp8Rows& to, DType dtype, int row, int columns, Values x,
                             WarpResults& results) {
  float top = 0;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    x.at[i] = rounded_to(dtype, x.at[i]);
    top = fp4::larger_magnitude(top, x.at[i]);
  }
  top = block_fold(top, results, fp4::larger_magnitude);
  const float scale = top == 0 ? 1.0F : max(top / 448.0F, std::numeric_limits<float>::min());
  if (threadIdx.x == 0) to.scales[row] = scale;
  const int first = static_cast<int>(threadIdx.x) * kSize;
  if (first >= columns) return;
  std::uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kSize; i += 2) {
    words[i / 4] |= pack_fp8_pair(x.at[i] / scale, x.at[i + 1] / scale) << i % 4 * 8;
  }
  static_cast<uint2*>(to.values.data)[to.values.offset(0, row, first) / kSize] = {words[0],
                                                                                  words[1]};
}

/// A thread's first chunk stays in registers. Its others are read again in each pass. With kWhole
/// it has no others. With a `kTeam` of lanes for each row, as suits heads, a block takes several
/// rows.
template <bool kWhole, int kTeam = 1>
__global__ void __launch_bounds__(kMostThreads)
    norm_kernel(const __grid_constant__ NormParams params) {
  __shared__ WarpResults sums[4];
  constexpr bool kInTeams = kTeam > 1;
  const int thread = static_cast<int>(threadIdx.x);
  const int block = static_cast<int>(blockIdx.x);
  const int index = kInTeams ? block * (kTeamsThreads / kTeam) + thread / kTeam : block;
  const int batch = index / params.rows;
  const int row = index % params.rows;
  const int own = (kInTeams ? thread % kTeam : thread) * kSize;
  const int columns = kInTeams && batch >= params.batch ? 0 : params.columns;
  const auto row_sum = [](float x, WarpResults& results) {
    return kInTeams ? team_sum(x, kTeam) : block_fold(x, results, plus<float>);
  };
  const auto of_x = [&](int first) { return Chunk<kWhole>(batch, row, first, columns); };
  const auto of_vector = [&](int first) { return Chunk<kWhole>(0, row, first, columns); };
  const auto for_each_first = [&](const auto& visit) {
    if constexpr (kWhole) {
      if (own < columns) visit(own);
    } else {
#pragma unroll 1
      for (int first = own; first < columns; first += static_cast<int>(blockDim.x) * kSize) {
        visit(first);
      }
    }
  };

  pdl_trigger();
  Bits weight = of_vector(own).fetch(params.weight);
  Bits bias = of_vector(own).fetch(params.bias);
  const Bits addend_weight = kWhole ? of_vector(own).fetch(params.addend_weight) : Bits{};
  // The weights read since x was last used may have pushed it out of L2.
  of_x(own).prefetch(params.x);
  pdl_wait();
  const Bits own_x = of_x(own).fetch(params.x);
  const Values own_addend = of_x(own).read(params.addend);

  const bool norms_addend = !kInTeams && params.addend_weight.data != nullptr;
  float addend_factor = 0;
  if (norms_addend) {
    float squares = 0;
    for_each_first([&](int first) {
      squares = add_squares(first == own ? own_addend : of_x(first).read(params.addend), squares);
    });
    addend_factor = rms_factor(row_sum(squares, sums[3]), columns, params.addend_epsilon);
  }
  const auto sum_of = [&](int first, Values x, const Values& addend) {
    const Values scale = kWhole ? chunks::to_float(addend_weight, params.addend_weight.dtype)
                                : of_vector(first).read(params.addend_weight);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float term = norms_addend ? addend.at[i] * addend_factor * scale.at[i] : addend.at[i];
      x.at[i] = __fmul_rn(fmaf(params.addend_scale, term, x.at[i]), params.sum_scale);
    }
    return x;
  };
  const Values held = sum_of(own, chunks::to_float(own_x, params.x.dtype), own_addend);
  const auto for_each_chunk = [&](const auto& visit) {
    for_each_first([&](int first) {
      visit(first, first == own ? held
                                : sum_of(first, of_x(first).read(params.x),
                                         of_x(first).read(params.addend)));
    });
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
  const float factor = rms_factor(row_sum(squares, sums[1]), columns, params.epsilon);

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
  if (kWhole && !kInTeams && params.fp8.is_given()) {
    write_fp8(params.fp8, params.out.dtype, row, columns, result, sums[2]);
  }
}

/// A block takes a token.
__global__ void __launch_bounds__(kMostThreads)
    gate_heads_kernel(const __grid_constant__ GateHeadsParams params) {
  __shared__ WarpResults largest;
  const ScaleRowsParams& gating = params.gating;
  const int row = static_cast<int>(blockIdx.x);
  const int own = static_cast<int>(threadIdx.x) * kSize;
  const Chunk<true> chunk(0, row, own, gating.columns);
  pdl_trigger();
  const Values scale =
      Chunk<true>(0, 0, own % params.head_dim, params.head_dim).read(params.weight);
  pdl_wait();
  const Bits gate_bits = chunk.fetch(gating.gates);
  Values x = chunk.read(gating.x);
  if (params.weight.data != nullptr) {
    const float factor = rms_factor(team_sum(add_squares(x, 0), params.head_dim / kSize),
                                    params.head_dim, params.epsilon);
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      x.at[i] = rounded_to(gating.x.dtype, x.at[i] * factor * scale.at[i]);
  }
  const Values gates = chunks::to_float(gate_bits, gating.gates.dtype);
#pragma unroll
  for (int i = 0; i < kSize; ++i) x.at[i] = gating.gated(x.at[i], gates.at[i]);
  chunk.write(gating.x, x);
  if (params.fp8.is_given()) write_fp8(params.fp8, gating.x.dtype, row, gating.columns, x, largest);
}

bool is_held(const Matrix& matrix, int columns) {
  return columns <= kMostThreads * kSize &&
         (matrix.data == nullptr || lies_in_runs(matrix, columns, kSize));
}

}  // namespace

bool norm_holds_rows(const NormParams& params) {
  return std::ranges::all_of(std::array{params.x, params.addend, params.addend_weight,
                                        params.weight, params.bias, params.out, params.fp8.values},
                             [&](const Matrix& matrix) { return is_held(matrix, params.columns); });
}

void norm(const NormParams& params, const Launch& launch) {
  const int rows = params.batch * params.rows;
  const bool is_whole = norm_holds_rows(params);
  if (is_whole && params.columns <= 32 * kSize && !params.fp8.is_given() &&
      params.addend_weight.data == nullptr) {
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

bool gate_heads_takes(const GateHeadsParams& params) {
  const ScaleRowsParams& gating = params.gating;
  const bool is_team = std::has_single_bit<unsigned>(params.head_dim) &&
                       params.head_dim <= 32 * kSize && is_held(params.weight, params.head_dim);
  return (params.weight.data == nullptr || is_team) && is_held(gating.x, gating.columns) &&
         is_held(gating.gates, gating.columns) && is_held(params.fp8.values, gating.columns);
}

void gate_heads(const GateHeadsParams& params, const Launch& launch) {
  launch_kernel<gate_heads_kernel>(params, {params.gating.rows, threads_for(params.gating.columns)},
                                   launch, "gate_heads");
}

}  // namespace fulmen::kernels::cuda

// Picks the kernel for a dtype, and finishes the tiles of split-K.
#include "kernels/cuda/gemm/sm80/gemm.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/row_epilogue.cuh"

namespace fulmen::kernels::sm80 {
namespace {

constexpr int kThreads = 128;

struct SplitArguments {
  GemmArguments gemm;
  Divisor row_threads;  ///< The threads that share a row.
  Divisor blocks;       ///< For each tile.
};

FULMEN_DEVICE uint4 plus(uint4 left, uint4 right, bool integers) {
  const auto add = [&](std::uint32_t x, std::uint32_t y) {
    return integers ? x + y : __float_as_uint(__uint_as_float(x) + __uint_as_float(y));
  };
  return {add(left.x, right.x), add(left.y, right.y), add(left.z, right.z), add(left.w, right.w)};
}

/// A thread adds up four sums' parts, from the first to the last.
__global__ void __launch_bounds__(kThreads)
    add_splits_kernel(const __grid_constant__ SplitArguments arguments) {
  constexpr int kBatch = 4;
  const GemmArguments& gemm = arguments.gemm;
  const GemmPlan& plan = gemm.plan;
  const int index = static_cast<int>(blockIdx.x) / arguments.blocks;
  const int thread =
      static_cast<int>(blockIdx.x) % arguments.blocks * kThreads + static_cast<int>(threadIdx.x);
  const int token = thread / arguments.row_threads;
  const cuda::TileOrder::Place place = gemm.order.at(plan.whole_tiles + index);
  const int row = place.row * plan.tile_m + token;
  const int column = 4 * (place.column * arguments.row_threads + thread % arguments.row_threads);
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (row >= gemm.params.m || column >= gemm.params.out_columns()) return;

  const int stride = plan.tile_m * plan.tile_n / 4;
  const uint4* parts = reinterpret_cast<const uint4*>(gemm.partial_sums) +
                       index * gemm.splits * stride + token * plan.tile_n / 4 +
                       thread % arguments.row_threads;
  cuda::RowEpilogue(gemm.params, gemm.epilogue, place.batch, column)
      .run<1>(row, 0, gemm.params.m, [&](int, int half) {
        uint4 total{};
#pragma unroll 1
        for (int first = 0; first < gemm.splits; first += kBatch) {
          uint4 batch[kBatch] = {};
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (first + i < gemm.splits) {
              batch[i] = parts[(first + i) * stride + half * arguments.row_threads];
            }
          }
#pragma unroll
          for (const uint4& part : batch) total = plus(total, part, gemm.epilogue.integer_sums);
        }
        return total;
      });
}

void add_splits(const GemmArguments& gemm, const cuda::Launch& launch) {
  const GemmPlan& plan = gemm.plan;
  const Divisor row_threads(cuda::RowEpilogue::row_threads_of(gemm.params, plan.tile_n));
  const Divisor blocks(ceil_div(min(plan.tile_m, gemm.params.m) * row_threads, kThreads));
  cuda::launch_kernel<add_splits_kernel>(SplitArguments{gemm, row_threads, blocks},
                                         {plan.split_tiles() * blocks, kThreads}, launch, "gemm");
}

auto launcher_for(const GemmParams& params) {
  const bool dequantizes = params.a.dtype != params.b.dtype;
  switch (params.a.dtype) {
    case DType::kFloat16:
      return dequantizes ? launch_dequantizing_gemm<__half> : launch_gemm<__half>;
    case DType::kBFloat16:
      return dequantizes ? launch_dequantizing_gemm<__nv_bfloat16> : launch_gemm<__nv_bfloat16>;
    case DType::kFloat8E4M3:
      return launch_gemm<__nv_fp8_e4m3>;
    case DType::kInt8:
      return launch_gemm<std::int8_t>;
    default:
      return launch_gemm<float>;
  }
}

}  // namespace

void gemm(const GemmParams& params, const GemmPlan& plan, void* workspace,
          const cuda::Launch& launch) {
  const auto transposed = [&](const Matrix& operand, int rows) {
    return cuda::layout_of(params, operand, rows) == cuda::OperandLayout::kTransposed;
  };
  const GemmArguments arguments{.params = params,
                                .plan = plan,
                                .order = {params, plan.tile_m, plan.tile_n},
                                .splits = Divisor(plan.splits),
                                .across = cuda::column_tiles(params, plan.tile_n),
                                .partial_sums = static_cast<std::uint32_t*>(workspace),
                                .transposed_a = transposed(params.a, params.m),
                                .transposed_b = transposed(params.b, params.n),
                                .epilogue = cuda::RowEpilogueOptions(params)};
  launcher_for(params)(arguments, launch);
  if (plan.splits > 1) add_splits(arguments, launch);
}

}  // namespace fulmen::kernels::sm80

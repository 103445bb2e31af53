// Matrix products with mma.sync.
//
// Algorithm. A block computes one tile, over all of the sum or a part of it (plan.h). The rows of b
// take mma.sync's 16-row side, so that a may have few. While a warp multiplies one step, it reads
// the next one's operands and starts its share of the copies of a later slab. 8-bit weights under
// 16-bit tokens, and FP8 factors, are widened in registers. Every tile adds a row's terms in the
// same order, so only a split changes its bits. The parts of a split sum go to workspace, and a
// second kernel adds them in their order (gemm.cu).
//
// Shared memory. A ring of stages, each a slab of b and one of a (k_tile.cuh), as deep as the GPU
// has room for. In the end it holds the sums, so that whole rows of them are finished together.
//
// Barriers. The block's, once for each slab: the next has landed, and the one before is free.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/gemm/sm80/epilogue.cuh"
#include "kernels/cuda/gemm/sm80/mainloop.cuh"

namespace fulmen::kernels::sm80 {

/// Dtypes and layouts that change only the loop are branches, and share the kernel's end.
template <typename T, bool kDequantizes, int kTile>
FULMEN_DEVICE void sum_tile(const GemmArguments& arguments, const BlockWork& work,
                            std::uint32_t* shared) {
  const auto sum = [&]<typename B, bool kTransposedA = false, bool kTransposedB = false>() {
    BlockSums<T, B, kTile, kTransposedA, kTransposedB>(arguments, work,
                                                       cuda::shared_address(shared))
        .run(shared);
  };
  if constexpr (kDequantizes) {
    if (arguments.params.b.dtype == DType::kInt8) return sum.template operator()<std::int8_t>();
    sum.template operator()<__nv_fp8_e4m3>();
  } else {
    if constexpr (sizeof(T) == 2 && kTile != kNarrowestTile) {
      if (arguments.turned_a && arguments.turned_b) return sum.template operator()<T, true, true>();
      if (arguments.turned_a) return sum.template operator()<T, true, false>();
    }
    if constexpr (sizeof(T) == 2) {
      if (arguments.turned_b) return sum.template operator()<T, false, true>();
    }
    sum.template operator()<T>();
  }
}

template <int kTileIndex>
FULMEN_DEVICE void store_partial_sums(const GemmArguments& arguments, const BlockWork& work,
                                      const uint4* sums) {
  constexpr GemmTile kTile = kGemmTiles[kTileIndex];
  constexpr int kFours = kTile.weights / 4;
  uint4* target =
      reinterpret_cast<uint4*>(arguments.partial_sums) + blockIdx.x * (kTile.sum_count() / 4);
  const unsigned count = min(work.tokens.count, int{kTile.tokens}) * kFours;
#pragma unroll 2
  for (unsigned i = threadIdx.x; i < count; i += kTile.threads()) {
    target[i] = sums[i / kFours * (kTile.sum_pitch() / 4) + i % kFours];
  }
}

template <int kTileIndex>
FULMEN_DEVICE void finish_tile(const GemmArguments& arguments, const BlockWork& work,
                               const uint4* sums) {
  constexpr GemmTile kTile = kGemmTiles[kTileIndex];
  constexpr int kRows = kTileIndex == kNarrowestTile ? 1 : 4;
  const int team = Finisher::team_of(arguments.params, kTile.weights);
  const int step = kTile.threads() / team;
  const int member = static_cast<int>(threadIdx.x) % team;
  if (4 * member >= work.weights.count) return;
  const Finisher finisher(arguments, work.place.batch, work.weights.first + 4 * member);
  const int tokens = min(work.tokens.count, int{kTile.tokens});
#pragma unroll 1
  for (int token = static_cast<int>(threadIdx.x) / team; token < tokens; token += kRows * step) {
    finisher.run<kRows>(work.tokens.first + token, step, [&](int i, int half) {
      return sums[(token + i * step) * (kTile.sum_pitch() / 4) + half * team + member];
    });
  }
}

/// Whether the architecture being compiled for has the instructions and the shared memory.
template <typename T, int kTile>
FULMEN_DEVICE constexpr bool is_built() {
  return (has_products<T>() || std::is_same_v<T, __nv_fp8_e4m3>)&&(kTile != kLargestTile ||
                                                                   FULMEN_ARCHITECTURE >= 80);
}

template <typename T, bool kDequantizes, int kTile>
__global__ void __launch_bounds__(kGemmTiles[kTile].threads(), kGemmTiles[kTile].neighbours)
    gemm_kernel(const __grid_constant__ GemmArguments arguments) {
  if constexpr (is_built<T, kTile>()) {
    extern __shared__ __align__(128) uint4 gemm_shared[];
    constexpr GemmTile kShape = kGemmTiles[kTile];
    const BlockWork work(arguments, kShape);
    sum_tile<T, kDequantizes, kTile>(arguments, work,
                                     reinterpret_cast<std::uint32_t*>(gemm_shared));
    cuda::pdl_trigger();
    __syncthreads();
    if (arguments.splits > 1) return store_partial_sums<kTile>(arguments, work, gemm_shared);
    finish_tile<kTile>(arguments, work, gemm_shared);
  } else {
    __trap();
  }
}

template <typename T, bool kDequantizes, int kTile = kNarrowestTile>
void launch_tile(const GemmArguments& arguments, const cuda::Launch& launch) {
  constexpr bool kDirect = !kDequantizes && !std::is_same_v<T, __nv_fp8_e4m3>;
  const GemmPlan& plan = arguments.plan;
  if constexpr (kTile > (kDirect ? kLargestTile : kLargestTile + 1)) {
    if (plan.tile < kTile) return launch_tile<T, kDequantizes, kTile - 1>(arguments, launch);
  }
  cuda::launch_kernel<gemm_kernel<T, kDequantizes, kTile>>(
      arguments, {plan.tiles * plan.splits, kGemmTiles[kTile].threads(), plan.shared_bytes}, launch,
      "gemm");
}

template <typename T>
void launch_gemm(const GemmArguments& arguments, const cuda::Launch& launch) {
  launch_tile<T, false>(arguments, launch);
}

template <typename T>
void launch_dequantizing_gemm(const GemmArguments& arguments, const cuda::Launch& launch) {
  launch_tile<T, true>(arguments, launch);
}

}  // namespace fulmen::kernels::sm80

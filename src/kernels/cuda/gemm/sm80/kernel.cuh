// GEMM with mma.sync.
//
// Algorithm. A block computes one tile, over all of K or, with split-K, a part of it. The rows of b
// take mma.sync's 16-row side, so that a may have few. While a warp multiplies one step, it reads
// the next one's fragments and starts its share of the copies of a later K tile. 8-bit weights
// under 16-bit tokens, and FP8 operands, are dequantised in registers. Every tile shape adds along
// K in the same order, so only split-K changes a row's bits. Only the tiles of the last wave are
// split: their partial sums go to workspace, and a second kernel adds them in order (gemm.cu). With
// groups, a block finds its tile from their ends. 4-bit weights have a mainloop of their own
// (four_bit_sums.cuh).
//
// Shared memory. A ring of stages, each a K tile of b and one of a (k_tile.cuh), as deep as the GPU
// has room for. In the end it holds the accumulators, so that the epilogue works on whole rows.
//
// Barriers. The block's, once for each K tile: the next has landed, and the one before is free.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/sm80/ring.cuh"
#include "kernels/cuda/gemm/row_epilogue.cuh"
#include "kernels/cuda/gemm/sm80/four_bit_sums.cuh"
#include "kernels/sequence.h"

namespace fulmen::kernels::sm80 {

/// A and B are the types that the operands are stored in.
template <typename A, typename B, int kTileIndex, bool kTransposedA = false,
          bool kTransposedB = false>
class BlockSums {
 public:
  FULMEN_DEVICE BlockSums(const GemmArguments& arguments, const BlockWork& work, std::uint32_t ring)
      : arguments_(arguments),
        work_(work),
        ring_(ring),
        first_token_(static_cast<int>(threadIdx.x) / 32 / kTile.weight_warps * 16 * kTokenGroups),
        first_weight_(static_cast<int>(threadIdx.x) / 32 % kTile.weight_warps * 16 * kWeightGroups),
        token_loader_(arguments.params.a, work.place.batch, work.tokens,
                      work.ks.begin + work.k_tiles.begin * kK),
        weight_loader_(arguments.params.b, work.place.batch, work.weights,
                       work.ks.begin + work.k_tiles.begin * kK),
        token_reader_(first_token_),
        weight_reader_(first_weight_) {}

  /// Leaves the bits of the sums in `target`, which is the ring, as [token][weight].
  FULMEN_DEVICE void run(std::uint32_t* target) {
    const int stages = arguments_.plan.stages;
    const int count = work_.k_tiles.size();
    const bool scaled = kMayScale && arguments_.params.has_k_scales();
    fill_ring();
    std::uint32_t reading = ring_;
    std::uint32_t filling = ring_ + (stages - 1) * kStageBytes;
    Fragments fragments[2];
    read(fragments[0], reading, 0);
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      if (turn + stages > count) stop_loading();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {
          finish_loading(filling);
          wait_for_k_tile();
          filling = reading;
          reading = reading == ring_ + (stages - 1) * kStageBytes ? ring_ : reading + kStageBytes;
        }
        read(fragments[(step + 1) % 2], reading, (step + 1) % kSteps);
        if (step < kLoadingSteps) start_loading(filling, step, kLoadingSteps);
        multiply(fragments[step % 2]);
      }
      if (scaled) promote(turn == 0 ? work_.k_tiles.end - 1 : work_.k_tiles.begin + turn - 1);
    }
    cuda::wait_chunks<0>();
    __syncthreads();
    write(target, scaled);
  }

 private:
  static constexpr GemmTile kTile = kGemmTiles[kTileIndex];
  static constexpr int kPanels = sizeof(A) / sizeof(B);
  static constexpr int kK = kKTileBytes / sizeof(B);
  static constexpr int kStageBytes = kTile.stage_bytes(kPanels);
  static constexpr int kTokenStart = kTile.weights * kKTileBytes;
  static constexpr int kTokenGroups = kTile.tokens / kTile.token_warps / 16;
  static constexpr int kWeightGroups = kTile.weights / kTile.weight_warps / 16;
  static constexpr bool kAllFp8 = std::is_same_v<A, __nv_fp8_e4m3>;
  static constexpr bool kDequantizes = kAllFp8 || kPanels > 1;
  static constexpr bool kMayScale = sizeof(B) == 1 && kTileIndex != kLargestTile;
  static constexpr int kSteps = kDequantizes ? 8 : 4;
  static constexpr int kLoadingSteps = 3;

  /// What the tensor cores multiply. fp16 holds every FP8 value.
  using T = std::conditional_t<kAllFp8, __half, A>;
  using Sum = SumOf<T>;
  using WeightReader = std::conditional_t<kDequantizes, DequantizingReader<Side::kWeights, B, T>,
                                          DirectReader<Side::kWeights, kTransposedB>>;
  using TokenReader =
      std::conditional_t<kAllFp8, DequantizingReader<Side::kTokens, A, T>,
                         std::conditional_t<kDequantizes, MatchingReader<kTile.tokens>,
                                            DirectReader<Side::kTokens, kTransposedA>>>;

  struct Fragments {
    std::conditional_t<kDequantizes, uint2, Fragment> weights[kWeightGroups];
    std::conditional_t<kAllFp8, uint2, Fragment> tokens[kTokenGroups];
  };

  /// The last K tile comes first, so that the loop never meets a ragged one.
  FULMEN_DEVICE void fill_ring() {
    const int ahead = work_.k_tiles.size() - 1;
    const int k_left = min(work_.ks.size() - (work_.k_tiles.end - 1) * kK, int{kK});
    cuda::pdl_wait();
    weight_loader_.load_ragged(ring_, ahead, k_left);
    token_loader_.load_ragged(ring_ + kTokenStart, ahead, k_left);
    cuda::commit_chunks();
#pragma unroll 1
    for (int stage = 1; stage < arguments_.plan.stages - 1; ++stage) {
      if (stage > ahead) stop_loading();
      start_loading(ring_ + stage * kStageBytes, 0, 1);
      finish_loading(ring_ + stage * kStageBytes);
    }
    wait_for_k_tile();
  }

  FULMEN_DEVICE void wait_for_k_tile() const {
    if constexpr (kTileIndex >= kFirstFlexibleTile) {
      wait_for_oldest(arguments_.plan.stages - 1);
    } else {
      cuda::wait_chunks<kUsualStages - 2>();
    }
    __syncthreads();
  }

  FULMEN_DEVICE void start_loading(std::uint32_t stage, int part, int parts) {
    weight_loader_.start(stage, part, parts);
    token_loader_.start(stage + kTokenStart, part, parts);
  }
  FULMEN_DEVICE void finish_loading(std::uint32_t stage) const {
    weight_loader_.finish(stage);
    token_loader_.finish(stage + kTokenStart);
    cuda::commit_chunks();
  }
  FULMEN_DEVICE void stop_loading() {
    weight_loader_.stop();
    token_loader_.stop();
  }

  FULMEN_DEVICE void read(Fragments& fragments, std::uint32_t stage, int step) const {
#pragma unroll
    for (int i = 0; i < kWeightGroups; ++i)
      fragments.weights[i] = weight_reader_.read(stage, i, step);
#pragma unroll
    for (int j = 0; j < kTokenGroups; ++j) {
      fragments.tokens[j] = token_reader_.read(stage + kTokenStart, j, step);
    }
  }

  FULMEN_DEVICE void multiply(const Fragments& fragments) {
    Fragment tokens[kTokenGroups];
#pragma unroll
    for (int j = 0; j < kTokenGroups; ++j) tokens[j] = TokenReader::operand(fragments.tokens[j]);
#pragma unroll
    for (int i = 0; i < kWeightGroups; ++i) {
      const Fragment weights = WeightReader::operand(fragments.weights[i]);
#pragma unroll
      for (int j = 0; j < kTokenGroups; ++j) mma<T>(&sums_[i].values[8 * j], weights, tokens[j]);
    }
  }

  /// The places of the lane's sums: `half` and `odd` are the two bits of a register's number.
  FULMEN_DEVICE int weight_of(int i, int half) const {
    return first_weight_ + 16 * i + 8 * half + cuda::lane_index() / 4;
  }
  FULMEN_DEVICE int token_of(int j, int odd) const {
    return first_token_ + 8 * j + cuda::lane_index() % 4 * 2 + odd;
  }

  /// Moves a K tile's sums to the totals, times their scales.
  FULMEN_DEVICE void promote(int k_tile) {
    const GemmParams& params = arguments_.params;
    const auto scale_at = [&](const OperandScale& scale, int row, int rows) {
      row = min(row, rows - 1);
      // Otherwise the compiler keeps every scale's address, and runs out of registers.
      asm volatile("" : "+r"(row));
      return scale.at(work_.place.batch, row, k_tile);
    };
    float weight_scales[2 * kWeightGroups];
#pragma unroll
    for (int i = 0; i < 2 * kWeightGroups; ++i) {
      weight_scales[i] =
          scale_at(params.b_scale, work_.weights.row(weight_of(i / 2, i % 2)), params.n);
    }
#pragma unroll
    for (int j = 0; j < 4 * kTokenGroups; ++j) {
      const float token_scale =
          sizeof(A) == 1
              ? scale_at(params.a_scale, work_.tokens.first + token_of(j / 2, j % 2), params.m)
              : 1.0F;
#pragma unroll
      for (int i = 0; i < 2 * kWeightGroups; ++i) {
        Sum& sum = sums_[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
        float& total = totals_[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
        total = fmaf(static_cast<float>(sum), __fmul_rn(weight_scales[i], token_scale), total);
        sum = 0;
      }
    }
  }

  FULMEN_DEVICE void write(std::uint32_t* target, bool scaled) const {
    target += token_of(0, 0) * kTile.sum_pitch() + weight_of(0, 0);
#pragma unroll
    for (int i = 0; i < kWeightGroups; ++i) {
#pragma unroll
      for (int r = 0; r < 8 * kTokenGroups; ++r) {
        target[cuda::fragment_column(0, r) * kTile.sum_pitch() + 16 * i +
               8 * cuda::fragment_half(r)] = scaled ? bits_of(totals_[i][r]) : bits_of(sums_[i][r]);
      }
    }
  }

  static FULMEN_DEVICE std::uint32_t bits_of(float sum) { return __float_as_uint(sum); }
  static FULMEN_DEVICE std::uint32_t bits_of(int sum) { return sum; }

  const GemmArguments& arguments_;
  const BlockWork& work_;
  std::uint32_t ring_;
  int first_token_, first_weight_;  ///< The warp's.
  KTileLoader<A, kTile.tokens, kPanels, kTile.threads(), kTransposedA> token_loader_;
  KTileLoader<B, kTile.weights, 1, kTile.threads(), kTransposedB> weight_loader_;
  TokenReader token_reader_;
  WeightReader weight_reader_;
  Accumulator<16 * kTokenGroups, Sum> sums_[kWeightGroups] = {};
  Accumulator<16 * kTokenGroups> totals_[kWeightGroups] = {};
};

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
    if constexpr (sizeof(T) == 2 && kTile != kSmallMTile) {
      if (arguments.transposed_a && arguments.transposed_b)
        return sum.template operator()<T, true, true>();
      if (arguments.transposed_a) return sum.template operator()<T, true, false>();
    }
    if constexpr (sizeof(T) == 2) {
      if (arguments.transposed_b) return sum.template operator()<T, false, true>();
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
      reinterpret_cast<uint4*>(arguments.partial_sums) + work.slot * (kTile.sum_count() / 4);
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
  constexpr int kRows = kTileIndex == kSmallMTile ? 1 : 4;
  const int row_threads = cuda::RowEpilogue::row_threads_of(arguments.params, kTile.weights);
  const int step = kTile.threads() / row_threads;
  const int member = static_cast<int>(threadIdx.x) % row_threads;
  if (4 * member >= work.weights.count) return;
  const cuda::RowEpilogue epilogue(arguments.params, arguments.epilogue, work.place.batch,
                                   work.weights.first + 4 * member);
  const int first = work.tokens.first;
  const int tokens = min(work.tokens.count, int{kTile.tokens});
#pragma unroll 1
  for (int token = static_cast<int>(threadIdx.x) / row_threads; token < tokens;
       token += kRows * step) {
    epilogue.run<kRows>(first + token, step, first + tokens, [&](int i, int half) {
      return sums[(token + i * step) * (kTile.sum_pitch() / 4) + half * row_threads + member];
    });
  }
}

/// Whether the architecture being compiled for has the instructions and the shared memory.
template <typename T, int kTile>
FULMEN_DEVICE constexpr bool is_built() {
  return (has_products<T>() || std::is_same_v<T, __nv_fp8_e4m3>)&&(kTile != kLargestTile ||
                                                                   FULMEN_ARCHITECTURE >= 80);
}

template <int kTile>
FULMEN_DEVICE void finish_block(const GemmArguments& arguments, const BlockWork& work,
                                const uint4* sums) {
  cuda::pdl_trigger();
  __syncthreads();
  if (work.slot >= 0) return store_partial_sums<kTile>(arguments, work, sums);
  finish_tile<kTile>(arguments, work, sums);
}

template <typename T, bool kDequantizes, int kTile>
__global__ void __launch_bounds__(kGemmTiles[kTile].threads(), kGemmTiles[kTile].neighbours)
    gemm_kernel(const __grid_constant__ GemmArguments arguments) {
  if constexpr (is_built<T, kTile>()) {
    extern __shared__ __align__(128) uint4 gemm_shared[];
    BlockWork work;
    work.find<kTile>(arguments, kKTileBytes / (kDequantizes ? 1 : sizeof(T)));
    if (work.tokens.count <= 0) return;
    sum_tile<T, kDequantizes, kTile>(arguments, work,
                                     reinterpret_cast<std::uint32_t*>(gemm_shared));
    finish_block<kTile>(arguments, work, gemm_shared);
  } else {
    __trap();
  }
}

template <typename T, WeightElement kElement>
__global__ void __launch_bounds__(kGemmTiles[kFourBitTile].threads(), kFourBitNeighbours)
    four_bit_gemm_kernel(const __grid_constant__ GemmArguments arguments) {
  if constexpr (has_products<T>()) {
    extern __shared__ __align__(128) uint4 gemm_shared[];
    BlockWork work;
    work.find<kFourBitTile>(arguments, kFourBitK);
    if (work.tokens.count <= 0) return;
    auto* words = reinterpret_cast<std::uint32_t*>(gemm_shared);
    const std::uint32_t ring = cuda::shared_address(words);
    work.tokens.count <= 32 ? FourBitSums<T, kElement, 4>(arguments.params, work, ring).run(words)
                            : FourBitSums<T, kElement, 8>(arguments.params, work, ring).run(words);
    finish_block<kFourBitTile>(arguments, work, gemm_shared);
  } else {
    __trap();
  }
}

template <typename T, bool kDequantizes, int kTile = kSmallMTile>
void launch_tile(const GemmArguments& arguments, const cuda::Launch& launch) {
  constexpr bool kDirect = !kDequantizes && !std::is_same_v<T, __nv_fp8_e4m3>;
  const GemmPlan& plan = arguments.plan;
  constexpr GemmTile kShape = kGemmTiles[kTile];
  if constexpr (kTile > (kDirect ? kLargestTile : kLargestTile + 1)) {
    if (plan.tile_m != kShape.tokens || plan.tile_n != kShape.weights)
      return launch_tile<T, kDequantizes, kTile - 1>(arguments, launch);
  }
  const int bytes = kShape.shared_bytes(token_panels(arguments.params), plan.stages);
  cuda::launch_kernel<gemm_kernel<T, kDequantizes, kTile>>(
      arguments, {plan.blocks, kShape.threads(), bytes}, launch, "gemm");
}

template <typename T>
void launch_gemm(const GemmArguments& arguments, const cuda::Launch& launch) {
  launch_tile<T, false>(arguments, launch);
}

template <typename T>
void launch_dequantizing_gemm(const GemmArguments& arguments, const cuda::Launch& launch) {
  if (!arguments.params.is_packed()) return launch_tile<T, true>(arguments, launch);
  const cuda::Grid grid{arguments.plan.blocks, kGemmTiles[kFourBitTile].threads(), kFourBitBytes};
  if (arguments.params.has_integer_groups()) {
    cuda::launch_kernel<four_bit_gemm_kernel<T, WeightElement::kInteger>>(arguments, grid, launch,
                                                                          "gemm");
  } else {
    cuda::launch_kernel<four_bit_gemm_kernel<T, WeightElement::kE2m1>>(arguments, grid, launch,
                                                                       "gemm");
  }
}

}  // namespace fulmen::kernels::sm80

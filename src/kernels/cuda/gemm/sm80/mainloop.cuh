// A block's sums over its slabs.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/sm80/ring.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/sm80/arguments.h"
#include "kernels/cuda/gemm/sm80/k_tile.cuh"
#include "kernels/sequence.h"

namespace fulmen::kernels::sm80 {

struct BlockWork {
  cuda::TileOrder::Place place;
  Range slabs;
  KTileRows tokens, weights;

  FULMEN_DEVICE BlockWork(const GemmArguments& arguments, GemmTile tile)
      : place(arguments.order.at(static_cast<int>(blockIdx.x) / arguments.splits)) {
    const GemmParams& params = arguments.params;
    const int split = static_cast<int>(blockIdx.x) % arguments.splits;
    slabs = {split * arguments.plan.slabs / arguments.splits,
             (split + 1) * arguments.plan.slabs / arguments.splits};
    tokens = {place.row * tile.tokens, params.m - place.row * tile.tokens};
    const int half = params.activation == Activation::kSwiglu ? tile.weights / 2 : 0;
    const int first = place.column * (tile.weights - half);
    weights = {first, params.out_columns() - first, half > 0 ? params.n / 2 - half : 0, half};
  }
};

/// A and B are the types that the factors are stored in.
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
        token_loader_(arguments.params.a, work.place.batch, work.tokens, work.slabs.begin),
        weight_loader_(arguments.params.b, work.place.batch, work.weights, work.slabs.begin),
        token_reader_(first_token_),
        weight_reader_(first_weight_) {}

  /// Leaves the bits of the sums in `target`, which is the ring, as [token][weight].
  FULMEN_DEVICE void run(std::uint32_t* target) {
    const int stages = arguments_.plan.stages;
    const int count = work_.slabs.size();
    const bool scaled = kMayScale && cuda::scales_by_depth(arguments_.params);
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
          wait_for_slab();
          filling = reading;
          reading = reading == ring_ + (stages - 1) * kStageBytes ? ring_ : reading + kStageBytes;
        }
        read(fragments[(step + 1) % 2], reading, (step + 1) % kSteps);
        if (step < kLoadingSteps) start_loading(filling, step, kLoadingSteps);
        multiply(fragments[step % 2]);
      }
      if (scaled) promote(turn == 0 ? work_.slabs.end - 1 : work_.slabs.begin + turn - 1);
    }
    cuda::wait_chunks<0>();
    __syncthreads();
    write(target, scaled);
  }

 private:
  static constexpr GemmTile kTile = kGemmTiles[kTileIndex];
  static constexpr int kPanels = sizeof(A) / sizeof(B);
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

  /// The last slab comes first, so that the loop never meets a ragged one.
  FULMEN_DEVICE void fill_ring() {
    const int ahead = work_.slabs.size() - 1;
    const int terms = min<int>(
        arguments_.params.k - (work_.slabs.end - 1) * (kKTileBytes / sizeof(B)), kKTileBytes);
    cuda::pdl_wait();
    weight_loader_.load_ragged(ring_, ahead, terms);
    token_loader_.load_ragged(ring_ + kTokenStart, ahead, terms);
    cuda::commit_chunks();
#pragma unroll 1
    for (int stage = 1; stage < arguments_.plan.stages - 1; ++stage) {
      if (stage > ahead) stop_loading();
      start_loading(ring_ + stage * kStageBytes, 0, 1);
      finish_loading(ring_ + stage * kStageBytes);
    }
    wait_for_slab();
  }

  FULMEN_DEVICE void wait_for_slab() const {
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

  /// Moves a slab's sums to the totals, times their scales.
  FULMEN_DEVICE void promote(int slab) {
    const GemmParams& params = arguments_.params;
    const auto scale_at = [&](const OperandScale& scale, int row, int rows) {
      row = min(row, rows - 1);
      // Otherwise the compiler keeps every scale's address, and runs out of registers.
      asm volatile("" : "+r"(row));
      return scale.at(work_.place.batch, row, slab);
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

}  // namespace fulmen::kernels::sm80

// The small-M kernel's mainloop for a warp's 16 rows of 4-bit weights: FP4 or integers, as its
// Scales say.
#pragma once

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/gemm/sm90/small_m/block_scales.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, typename Scales, typename Shared>
class FourBitMainloop {
 public:
  /// `row` is the lane's upper one, of the weight.
  FULMEN_DEVICE FourBitMainloop(const GemmParams& params, Shared& shared, const SmallMWork& work,
                                int warp, int row)
      : shared_(shared),
        work_(work),
        warp_(warp),
        ring_(shared.pipeline),
        scales_(params, work, row) {}

  template <int kTokens>
  FULMEN_DEVICE void run(Accumulator<kTokens>& sums) {
    scales_.fetch();
    sums.clear();
    if constexpr (kTokens > 16) {
      sum_by_wgmma(sums);
    } else {
      work_.tile.rows.size() > 8 ? sum_by_mma<2>(sums) : sum_by_mma<1>(sums);
    }
    sums.scale_rows({Scales::kUnit, Scales::kUnit});
  }

 private:
  using Stage = typename Shared::Stage;
  using Weights = std::remove_extent_t<decltype(Stage::weights)>;
  using Tokens = decltype(Stage::tokens);
  static constexpr int kLowerRow = 8 * Shared::kWeightBytes;

  /// For 8 or 16 tokens, where dequantising is what takes the time. With mma.sync the order of
  /// elements is free, so a lane keeps its own quarter of the K tile, which takes fewer
  /// instructions. The lanes of a quad go through theirs in different orders, and so meet in no
  /// bank.
  template <int kOctets>
  FULMEN_DEVICE void sum_by_mma(Accumulator<16>& sums) {
    // The shuffles keep the compiler from working these out again for every K tile.
    const int lane = cuda::lane_index();
    const auto held = [&](int value) { return __shfl_sync(cuda::kWholeWarp, value, lane); };
    const int quarter = lane % 4;
    const int k = 64 * quarter + 16 * quarter;
    const int first_weights = held(Weights::offset(warp_ % 4 * 16 + lane / 4, k / 4));
    const int first_tokens = held(Tokens::offset(lane / 4, k));
    const int first_scale = held(Scales::selector(quarter));
    Accumulator<16> second{};  // Or every mma would wait for the one before.
#pragma unroll 1
    for (int left = work_.k_tiles.size(); left > 0; --left) {
      const Stage& stage = shared_.stages[ring_.stage()];
      scales_.next_k_tile();
      ring_.wait_full();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint2 words[2];
        std::uint32_t scales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          words[half] = *reinterpret_cast<const uint2*>(
              &stage.weights[warp_ / 4].bytes[(first_weights ^ 8 * step) + half * kLowerRow]);
          scales[half] = __byte_perm(scales_.scales(half).x, scales_.scales(half).y,
                                     first_scale ^ Scales::selector_step(step));
        }
#pragma unroll
        for (int word = 0; word < 2; ++word) {
          cuda::Fragment weights[2];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            weights[i / 4].words[i % 4] = Scales::dequantize(
                word == 0 ? words[i % 2].x : words[i % 2].y, i / 2, scales[i % 2]);
          }
          const int place = first_tokens ^ (32 * step + 16 * word);
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            const uint4 x = *reinterpret_cast<const uint4*>(
                &stage.tokens.bytes[place + octet * 8 * kKTileBytes]);
            cuda::mma<T>(&sums.values[4 * octet], weights[0], x.x, x.y);
            cuda::mma<T>(&second.values[4 * octet], weights[1], x.z, x.w);
          }
        }
      }
      ring_.release();
    }
    promote(sums, 0, second);
  }

  /// While the tensor cores multiply one operand, the warp dequantises the next.
  template <int kTokens>
  FULMEN_DEVICE void sum_by_wgmma(Accumulator<kTokens>& sums) {
    // Two blocks to a multiprocessor leave few registers.
    constexpr int kWidth = kTokens == 48 || kTokens == 64 ? 32 : 64;
    Operand<T, kWidth> operands[2];
    Cursor running = ring_;
    int left = work_.k_tiles.size();
    scales_.next_k_tile();
    dequantize(0, operands[0]);
#pragma unroll 1
    do {
#pragma unroll
      for (int first = 0; first < Scales::kK; first += kWidth) {
        auto& operand = operands[first / kWidth % 2];
        auto& next = operands[1 - first / kWidth % 2];
        const Tokens& tokens = shared_.stages[running.stage()].tokens;
        wgmma_fence(sums, operand);
        multiply(sums, operand, Factor<Tokens, false>(tokens, 0, first % Shared::kK), Sum::kAdd);
        wgmma_commit();
        if (first + kWidth < Scales::kK) {
          dequantize(first + kWidth, next);
        } else if (--left > 0) {
          scales_.next_k_tile();
          dequantize(0, next);
        }
        wgmma_wait<0>(sums, operand);
        if ((first + kWidth) % Shared::kK == 0) running.release();
      }
    } while (left > 0);
  }

  /// The K tile's kWidth elements from `first` on. Of every eight elements of a row, a lane needs
  /// one byte's.
  template <int kWidth>
  FULMEN_DEVICE void dequantize(int first, Operand<T, kWidth>& operand) {
    if (first % Shared::kK == 0) ring_.wait_full();
    const Weights& weights = shared_.stages[ring_.stage()].weights[warp_ / 4];
    const int lane = cuda::lane_index();
    const int start = Weights::offset(warp_ % 4 * 16 + lane / 4, 0);
#pragma unroll
    for (int run = 0; run < kWidth / 32; ++run) {
      const int chunk = first / 32 + run;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 words = *reinterpret_cast<const uint4*>(
            &weights.bytes[(start ^ 16 * chunk % Shared::kWeightBytes) + half * kLowerRow]);
        const std::uint32_t eights[] = {words.x, words.y, words.z, words.w};
        const uint2& own = scales_.scales(half);
        const std::uint32_t scales =
            __shfl_sync(cuda::kWholeWarp, chunk % 2 == 0 ? own.x : own.y, chunk / 2, 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          operand.pairs[8 * run + 2 * i + half] =
              Scales::dequantize(eights[i], lane % 4, Scales::for_run(scales, i / 2));
        }
      }
    }
    if ((first + kWidth) % Shared::kK == 0) ring_.advance();
  }

  Shared& shared_;
  const SmallMWork& work_;
  int warp_;
  Cursor<Shared::kStages> ring_;
  Scales scales_;
};

}  // namespace fulmen::kernels::sm90

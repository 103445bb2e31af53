// A warp's 16 rows of a K tile of 4-bit weights: FP4 or integers, as its Scales say.
#pragma once

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/gemm/sm90/small_m/block_scales.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, typename Scales>
class FourBitOperand : public Scales {
 public:
  using FewTokens = SharedTile<T, 16, Scales::kK>;

  using Scales::Scales;

  FULMEN_DEVICE void start(int warp) {
    this->fetch();
    // The shuffles keep the compiler from working these out again for every K tile.
    const int lane = cuda::lane_index();
    const auto held = [&](int value) { return __shfl_sync(cuda::kWholeWarp, value, lane); };
    const int quarter = lane % 4;
    const int k = 64 * quarter + 16 * quarter;
    first_weights_ = held(KTiles<T, kPanelRows>::offset(warp % 4 * 16 + lane / 4, k / 4));
    first_tokens_ = held(FewTokens::offset(lane / 4, k));
    first_scale_ = held(Scales::selector(quarter));
  }

  /// For 8 or 16 tokens, where dequantising is what takes the time. With mma.sync the order of
  /// elements is free, so a lane keeps its own quarter of the K tile, which takes a third fewer
  /// instructions than `dequantize`. The lanes of a quad go through theirs in different orders, and
  /// so meet in no bank.
  template <int kOctets>
  FULMEN_DEVICE void multiply(const KTiles<T, kPanelRows>& k_tile, const FewTokens& tokens,
                              Accumulator<16>& sums) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int place = first_weights_ ^ 8 * step;
      uint2 words[2];
      std::uint32_t scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        words[half] =
            *reinterpret_cast<const uint2*>(&k_tile.bytes[place + half * 8 * kKTileBytes]);
        scales[half] = __byte_perm(this->scales(half).x, this->scales(half).y,
                                   first_scale_ ^ Scales::selector_step(step));
      }
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        cuda::Fragment left[2];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          left[i / 4].words[i % 4] =
              Scales::dequantize(word == 0 ? words[i % 2].x : words[i % 2].y, i / 2, scales[i % 2]);
        }
        const int token_place = first_tokens_ ^ (32 * step + 16 * word);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const uint4 x =
              *reinterpret_cast<const uint4*>(&tokens.bytes[token_place + octet * 8 * kKTileBytes]);
          cuda::mma<T>(&sums.values[4 * octet], left[0], x.x, x.y);
          cuda::mma<T>(&sums.values[4 * octet], left[1], x.z, x.w);
        }
      }
    }
  }

  /// The kWidth elements from `first` on, as wgmma's left operand. Of every eight elements of a
  /// row, a lane needs one byte's.
  template <int kWidth>
  FULMEN_DEVICE void dequantize(const KTiles<T, kPanelRows>& k_tile, int warp, int first,
                                Operand<T, kWidth>& operand) const {
    const int lane = cuda::lane_index();
    const int start = k_tile.offset(warp % 4 * 16 + lane / 4, 0);
#pragma unroll
    for (int run = 0; run < kWidth / 32; ++run) {
      const int chunk = first / 32 + run;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 words = *reinterpret_cast<const uint4*>(
            &k_tile.bytes[(start ^ 16 * chunk) + half * 8 * kKTileBytes]);
        const std::uint32_t eights[] = {words.x, words.y, words.z, words.w};
        const std::uint32_t scales =
            __shfl_sync(cuda::kWholeWarp,
                        chunk % 2 == 0 ? this->scales(half).x : this->scales(half).y, chunk / 2, 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          operand.pairs[8 * run + 2 * i + half] =
              Scales::dequantize(eights[i], lane % 4, Scales::for_run(scales, i / 2));
        }
      }
    }
  }

 private:
  /// For `multiply`, of the lane's first 16 elements: two offsets and a selector of bytes.
  int first_weights_, first_tokens_, first_scale_;
};

}  // namespace fulmen::kernels::sm90

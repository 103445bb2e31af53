// A warp's 16 rows of a K tile of 4-bit weights.
//
// TMA can't reach the blocks' scales, whose rows are seldom multiples of 16 bytes. So each lane of
// a quad reads those of a quarter of the K tile, a K tile ahead.
#pragma once

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/gemm/sm90/small_m/layout.cuh"
#include "kernels/cuda/quant/dequantize_fp4.cuh"

namespace fulmen::kernels::sm90 {

template <typename T>
class Fp4Operand {
 public:
  static constexpr int kK = 2 * kKTileBytes;
  using FewTokens = SharedTile<T, 16, kK>;

  /// `row` is the lane's upper one, of the weight.
  FULMEN_DEVICE Fp4Operand(const GemmParams& params, const SmallMWork& work, int row)
      : is_mx_(params.format.scale_type == DType::kUInt8),
        k_(work.k_tiles.begin * kK + cuda::lane_index() % 4 * (kK / 4)),
        end_(min(params.k, work.k_tiles.end * kK)) {
    const Matrix& scales = params.block_scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] =
          static_cast<const std::uint8_t*>(scales.data) +
          scales.offset(work.tile.group, min(row + 8 * half, params.n - 1), k_ >> shift());
    }
  }

  /// Asks L2 for the first scales, which is safe while the kernel before runs.
  FULMEN_DEVICE void prefetch() const {
    constexpr int kLineK = 128 * 16;
    const int ahead = cuda::lane_index() % 4 * kLineK;
    if (k_ + ahead >= end_) return;
    for (const std::uint8_t* row : rows_) cuda::prefetch_at(row + (ahead >> shift()));
  }

  FULMEN_DEVICE void start(int warp) {
    fetch();
    // The shuffles keep the compiler from working these out again for every K tile.
    const int lane = cuda::lane_index();
    const auto held = [&](int value) { return __shfl_sync(cuda::kWholeWarp, value, lane); };
    const int quarter = lane % 4;
    const int k = 64 * quarter + 16 * quarter;
    first_weights_ = held(KTiles<T, kPanelRows>::offset(warp % 4 * 16 + lane / 4, k / 4));
    first_tokens_ = held(FewTokens::offset(lane / 4, k));
    first_scale_ = held(0x1010 + 0x2222 * quarter);
  }

  /// Comes before each K tile.
  FULMEN_DEVICE void next_k_tile() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = cuda::Fp4<T>::scales_of(fetched_[half], is_mx_);
    }
    fetch();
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
        scales[half] = __byte_perm(scales_[half].x, scales_[half].y, first_scale_ ^ 0x2222 * step);
      }
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        cuda::Fragment left[2];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          left[i / 4].words[i % 4] = cuda::Fp4<T>::dequantize(
              word == 0 ? words[i % 2].x : words[i % 2].y, i / 2, scales[i % 2]);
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
        const std::uint32_t scales = __shfl_sync(
            cuda::kWholeWarp, chunk % 2 == 0 ? scales_[half].x : scales_[half].y, chunk / 2, 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          operand.pairs[8 * run + 2 * i + half] =
              cuda::Fp4<T>::dequantize(eights[i], lane % 4, cuda::Fp4<T>::spread(scales, i / 2));
        }
      }
    }
  }

 private:
  FULMEN_DEVICE int shift() const { return is_mx_ ? 5 : 4; }

  FULMEN_DEVICE void fetch() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      std::uint32_t bytes = 0;
      if (k_ < end_) {
        bytes = is_mx_ ? *reinterpret_cast<const std::uint16_t*>(rows_[half])
                       : *reinterpret_cast<const std::uint32_t*>(rows_[half]);
      }
      fetched_[half] = bytes;
      rows_[half] += kK >> shift();
    }
    k_ += kK;
  }

  bool is_mx_;
  int k_;  ///< The lane's next to fetch.
  int end_;
  const std::uint8_t* rows_[2];
  std::uint32_t fetched_[2];
  /// For `multiply`, of the lane's first 16 elements: two offsets and a selector of bytes.
  int first_weights_, first_tokens_, first_scale_;
  uint2 scales_[2];  ///< Of type T, for each 16 elements.
};

}  // namespace fulmen::kernels::sm90

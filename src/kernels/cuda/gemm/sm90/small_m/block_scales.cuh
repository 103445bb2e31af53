// The block scales of a warp's 16 rows of a weight, a K tile at a time.
//
// TMA can't reach them, as their rows are seldom multiples of 16 bytes. So each lane of a quad
// reads those of a quarter of the K tile, a K tile ahead. In both classes:
//
//   `row`          is the lane's upper one, of the weight;
//   `prefetch`     asks L2 for the first scales, which is safe while the kernel before runs;
//   `fetch`        comes once, and then `next_k_tile` before each K tile;
//   `scales`       has, for both of the lane's rows, a word for each 32 elements of its quarter;
//   `selector`     XORed with `selector_step`, picks from those words what `dequantize` takes for
//                  run `quarter ^ step` of 16 elements;
//   `for_run`      does that for the first or second run of one word.
#pragma once

#include "kernels/cuda/gemm/sm90/small_m/layout.cuh"
#include "kernels/cuda/quant/dequantize_fp4.cuh"
#include "kernels/cuda/quant/dequantize_integers.cuh"

namespace fulmen::kernels::sm90 {

template <typename T>
class Fp4Scales : public cuda::Fp4<T> {
 public:
  static constexpr int kK = 2 * kKTileBytes;

  FULMEN_DEVICE Fp4Scales(const GemmParams& params, const SmallMWork& work, int row)
      : is_mx_(params.format.scale_type == DType::kUInt8),
        k_(work.k_tiles.begin * kK + cuda::lane_index() % 4 * (kK / 4)),
        end_(min(params.k, work.k_tiles.end * kK)) {
    const Matrix& blocks = params.block_scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] =
          static_cast<const std::uint8_t*>(blocks.data) +
          blocks.offset(work.tile.group, min(row + 8 * half, params.n - 1), k_ >> shift());
    }
  }

  FULMEN_DEVICE void prefetch() const {
    constexpr int kLineK = 128 * 16;
    const int ahead = cuda::lane_index() % 4 * kLineK;
    if (k_ + ahead >= end_) return;
    for (const std::uint8_t* row : rows_) cuda::prefetch_at(row + (ahead >> shift()));
  }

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

  FULMEN_DEVICE void next_k_tile() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = cuda::Fp4<T>::scales_of(fetched_[half], is_mx_);
    }
    fetch();
  }

  FULMEN_DEVICE const uint2& scales(int half) const { return scales_[half]; }
  static FULMEN_DEVICE int selector(int quarter) { return 0x1010 + 0x2222 * quarter; }
  static FULMEN_DEVICE int selector_step(int step) { return 0x2222 * step; }
  static FULMEN_DEVICE std::uint32_t for_run(std::uint32_t word, int run) {
    return cuda::Fp4<T>::spread(word, run);
  }

 private:
  FULMEN_DEVICE int shift() const { return is_mx_ ? 5 : 4; }

  bool is_mx_;
  int k_;  ///< The lane's next to fetch.
  int end_;
  const std::uint8_t* rows_[2];
  std::uint32_t fetched_[2];
  uint2 scales_[2];  ///< Of type T, for each 16 elements.
};

/// The words of a row have stride 1. Past the end of K a scale is 0.
template <typename T, int kPacking>
class IntegerScales : public cuda::Integers<T, kPacking> {
 public:
  static constexpr int kK = kPacking * kKTileBytes;
  static constexpr float kUnit = 1;

  FULMEN_DEVICE IntegerScales(const GemmParams& params, const SmallMWork& work, int row)
      : shift_(integers::group_shift(params.format.group)),
        next_(work.k_tiles.begin * kK + cuda::lane_index() % 4 * (kK / 4)),
        last_(min(params.k, work.k_tiles.end * kK) - 1) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] =
          static_cast<const std::uint32_t*>(params.block_scales.data) +
          params.block_scales.offset(work.tile.group, min(row + 8 * half, params.n - 1), 0);
    }
  }

  FULMEN_DEVICE void prefetch() const {
    constexpr int kLineWords = 128 / 4;
    const int group = min((next_ >> shift_) + cuda::lane_index() % 4 * kLineWords, last_ >> shift_);
    for (const std::uint32_t* row : rows_) cuda::prefetch_at(row + group);
  }

  FULMEN_DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < 2 * kPacking; ++i) {
      const int k = next_ + i / 2 * integers::kLeastGroup;
      fetched_[i % 2][i / 2] = k <= last_ ? rows_[i % 2][k >> shift_] : 0;
    }
    next_ += kK;
  }

  FULMEN_DEVICE void next_k_tile() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = {this->group_of(fetched_[half][0]),
                       this->group_of(fetched_[half][kPacking - 1])};
    }
    fetch();
  }

  FULMEN_DEVICE const uint2& scales(int half) const { return scales_[half]; }
  static FULMEN_DEVICE int selector(int quarter) { return cuda::group_selector(quarter); }
  static FULMEN_DEVICE int selector_step(int step) { return cuda::group_selector_step(step); }
  static FULMEN_DEVICE std::uint32_t for_run(std::uint32_t word, int /*run*/) { return word; }

  /// For 8 bits: turns a K tile's values into its weights.
  FULMEN_DEVICE void apply_to(Operand<T, kKTileBytes>& operand) const {
    std::uint32_t groups[4][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      groups[i / 2][i % 2] = __shfl_sync(cuda::kWholeWarp, scales_[i % 2].x, i / 2, 4);
    }
#pragma unroll
    for (int i = 0; i < operand.kSize; ++i) {
      const cuda::GroupHolder holder = cuda::group_holder(i);
      operand.pairs[i] = this->apply(operand.pairs[i], groups[holder.quarter][holder.half]);
    }
  }

 private:
  int shift_;
  int next_, last_;  ///< Along K: the lane's next element to fetch for, and the block's last.
  const std::uint32_t* rows_[2];
  std::uint32_t fetched_[2][kPacking];
  uint2 scales_[2];
};

template <typename T, Stored kStored>
using BlockScales = std::conditional_t<kStored == Stored::kFp4, Fp4Scales<T>,
                                       IntegerScales<T, kStored == Stored::kInt4 ? 2 : 1>>;

}  // namespace fulmen::kernels::sm90

// From e2m1 to 16 bits.
//
// With its exponent and fraction where T has its lowest exponent bits and its highest fraction bit,
// a value is only too small by a power of two, subnormals too: 2^14 or 2^126. bf16 has the range to
// make up for most of that in the scales and for the rest in the sums, which spares each pair a
// multiplication. That is exact for scales from 2^-100 to 2^33, and larger ones overflow.
#pragma once

#include "kernels/cuda/device/elements.cuh"
#include "kernels/fp4.h"

namespace fulmen::kernels::cuda {

template <typename T>
struct Fp4 {
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  /// Multiplies sums of what `dequantize` gives.
  static constexpr float kUnit = kHalf ? 1 : 0x1p32F;

  /// The scales of four runs of 16 elements, from their four bytes of NVFP4 or two of MXFP4.
  static FULMEN_DEVICE uint2 scales_of(std::uint32_t bytes, bool is_mx) {
    const auto both = [](unsigned byte) {
      const float scale = fp4::scale_of(byte, DType::kUInt8);
      return pack_pair<T>(scale, scale);
    };
    const uint2 pairs =
        is_mx ? uint2{both(bytes & 0xFF), both(bytes >> 8)} : dequantize_fp8<T>(bytes);
    if constexpr (kHalf) return pairs;
    return {times(pairs.x, kBoth * 0x6E80), times(pairs.y, kBoth * 0x6E80)};  // 2^94
  }

  /// One of two scales in both halves, which the multiplication does for nothing.
  static FULMEN_DEVICE std::uint32_t spread(std::uint32_t pair, int half) {
    const auto& halves = reinterpret_cast<const __half2&>(pair);
    const __half2 both = half == 0 ? __low2half2(halves) : __high2half2(halves);
    return reinterpret_cast<const std::uint32_t&>(both);
  }

  /// The two values in one byte of `word`, times their scales.
  static FULMEN_DEVICE std::uint32_t dequantize(std::uint32_t word, int byte,
                                                std::uint32_t scales) {
    constexpr int kPlace = kHalf ? 9 : 6;
    // Each half gets a byte that starts with its value, below a byte of copies of the sign.
    std::uint32_t bits;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(bits)
        : "r"(word << 4), "r"(word), "r"(0xC480 + 0x1111 * byte));
    bits = bits << (kPlace - 4) & kBoth * (0x8000 | 7 << kPlace);
    return times(kHalf ? times(bits, kBoth * 0x7400) : bits, scales);  // 2^14
  }

 private:
  static constexpr std::uint32_t kBoth = 0x10001;

  static FULMEN_DEVICE std::uint32_t times(std::uint32_t pair, std::uint32_t by) {
    using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;
    const Pair product = __hmul2(reinterpret_cast<Pair&>(pair), reinterpret_cast<Pair&>(by));
    return reinterpret_cast<const std::uint32_t&>(product);
  }
};

}  // namespace fulmen::kernels::cuda

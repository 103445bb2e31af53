// From integers in groups (kernels/integers.h) to 16 bits.
//
// A value less its zero point is exact in T. The scale is rounded to T, and so is the product: the
// weight is the one that a 16-bit model would hold, and the same in every kernel.
#pragma once

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/quant/integer_bits.h"

namespace fulmen::kernels::cuda {

/// kPacking is 2 for 4 bits, and 1 for 8.
template <typename T, int kPacking>
struct Integers {
  /// A group's word as the others take it: two T, the scale and then what is subtracted.
  static FULMEN_DEVICE std::uint32_t group_of(std::uint32_t word) {
    const auto zero = static_cast<float>(integers::zero_of(word));
    if constexpr (kSubnormal) return pack_pair<T>(integers::scale_of(word) * 64, zero / 64);
    return pack_pair<T>(integers::scale_of(word), zero + (kPacking == 2 ? kNibbleBias : 0));
  }

  /// The two 4-bit values in one byte of `word`.
  static FULMEN_DEVICE std::uint32_t dequantize(std::uint32_t word, int byte, std::uint32_t group) {
#if __CUDA_ARCH__ >= 800  // Older GPUs have no such instruction, and refuse bf16.
    if constexpr (kSubnormal) {
      const Pair both = pair_of(group);
      const Pair values = __hfma2(pair_of(subnormal_nibbles(word, byte)), pair_of(kNibbleUnits),
                                  -Pair(both.y, both.y));
      return bits_of(__hmul2(values, Pair(both.x, both.x)));
    }
#endif
    return apply(biased_nibbles(word, byte), group);
  }

  /// To a pair from `dequantize_int8`.
  static FULMEN_DEVICE std::uint32_t apply(std::uint32_t values, std::uint32_t group) {
    const Pair both = pair_of(group);
    return bits_of(__hmul2(__hsub2(pair_of(values), Pair(both.y, both.y)), Pair(both.x, both.x)));
  }

  /// Eight neighbours: those of words[0] in 4 bits, and of two words in 8.
  static FULMEN_DEVICE uint4 eight(const std::uint32_t* words, std::uint32_t group) {
    if constexpr (kPacking == 2) {
      const auto pair = [&](int byte) { return dequantize(words[0], byte, group); };
      return {pair(0), pair(1), pair(2), pair(3)};
    } else {
      const uint2 low = dequantize_int8<T>(words[0]);
      const uint2 high = dequantize_int8<T>(words[1]);
      return {apply(low.x, group), apply(low.y, group), apply(high.x, group), apply(high.y, group)};
    }
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, __half>;
  /// Then values and zero points are 64 times too small, and the scale makes up for it.
  static constexpr bool kSubnormal = kPacking == 2 && !kHalf;
  using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;

  static FULMEN_DEVICE Pair pair_of(std::uint32_t bits) { return reinterpret_cast<Pair&>(bits); }
  static FULMEN_DEVICE std::uint32_t bits_of(Pair pair) {
    return reinterpret_cast<std::uint32_t&>(pair);
  }
};

}  // namespace fulmen::kernels::cuda

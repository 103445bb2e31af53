// Products of fp32 numbers on tensor cores, which take only 11 of their 24 bits.
//
// A number is cut into a high part that TF32 holds and the low rest, and
//   a b = high(a) high(b) + high(a) low(b) + low(a) high(b)
// up to 2^-21. Tensor cores truncate their sums, so callers add at most a few dozen products to one
// accumulator and then move it to an ordinary sum. An infinity has NaN for its low part.
//
// Each product below is 16 x 8 x 8, with operands laid out as for mma.m16n8k8.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/mma.cuh"

namespace fulmen::kernels::cuda {

template <int kSize>
struct SplitFloats {
  std::uint32_t high[kSize];
  std::uint32_t low[kSize];
};

/// Truncating would double the low part and its error, which dP - delta then magnifies.
FULMEN_DEVICE std::uint32_t nearest_tf32(std::uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
#else
  return (bits + 0x1000U) & 0xffffe000U;
#endif
}

template <int kSize>
FULMEN_DEVICE SplitFloats<kSize> split_floats(const std::uint32_t (&bits)[kSize]) {
  SplitFloats<kSize> parts;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    parts.high[i] = nearest_tf32(bits[i]);
    parts.low[i] = __float_as_uint(__uint_as_float(bits[i]) - __uint_as_float(parts.high[i]));
  }
  return parts;
}

FULMEN_DEVICE void add_tf32_product(float* sums, const std::uint32_t (&a)[4],
                                    const std::uint32_t (&b)[2]) {
  mma<float>(sums, {{a[0], a[1], a[2], a[3]}}, b[0], b[1]);
}

/// Three TF32 products, as accurate as multiply-adds in fp32. Scores need that, because the
/// exponential magnifies their errors. They get the same bits whichever side the queries are on.
template <bool kQueriesLeft = true>
struct ScoreProduct {
  using Left = SplitFloats<4>;
  using Right = SplitFloats<2>;

  static FULMEN_DEVICE Left left(const std::uint32_t (&bits)[4]) { return split_floats(bits); }
  static FULMEN_DEVICE Right right(const std::uint32_t (&bits)[2]) { return split_floats(bits); }
  static FULMEN_DEVICE void add(float* sums, const Left& a, const Right& b) {
    add_tf32_product(sums, kQueriesLeft ? a.low : a.high, kQueriesLeft ? b.high : b.low);
    add_tf32_product(sums, kQueriesLeft ? a.high : a.low, kQueriesLeft ? b.low : b.high);
    add_tf32_product(sums, a.high, b.high);
  }
};

/// One TF32 product, and one in bf16 for both small terms, in two thirds of the time. A term's
/// error is about 2^-20 of it, which is what a sum of a thousand terms loses in fp32 anyway.
struct ValueProduct {
  template <int kSize>
  struct Parts {
    std::uint32_t high[kSize];
    std::uint32_t pairs[kSize];  ///< In bf16: (high, low) on the left, (low, whole) on the right.
  };
  using Left = Parts<4>;
  using Right = Parts<2>;

  static FULMEN_DEVICE Left left(const std::uint32_t (&bits)[4]) {
    const auto parts = split_floats(bits);
    Left a;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a.high[i] = parts.high[i];
      a.pairs[i] = pair_of(parts.high[i], parts.low[i]);
    }
    return a;
  }
  static FULMEN_DEVICE Right right(const std::uint32_t (&bits)[2]) {
    const auto parts = split_floats(bits);
    return {{parts.high[0], parts.high[1]},
            {pair_of(parts.low[0], bits[0]), pair_of(parts.low[1], bits[1])}};
  }
  static FULMEN_DEVICE void add(float* sums, const Left& a, const Right& b) {
    mma<__nv_bfloat16>(sums, {{a.pairs[0], a.pairs[1], a.pairs[2], a.pairs[3]}}, b.pairs[0],
                       b.pairs[1]);
    add_tf32_product(sums, a.high, b.high);
  }

 private:
  static FULMEN_DEVICE std::uint32_t pair_of(std::uint32_t first, std::uint32_t second) {
    return pack_pair<__nv_bfloat16>(__uint_as_float(first), __uint_as_float(second));
  }
};

}  // namespace fulmen::kernels::cuda

// Single elements of tensors whose dtype is known only at run time.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "fulmen/dtype.h"
#include "kernels/cuda/device/numeric.cuh"

namespace fulmen::kernels::cuda {

/// From fp32, fp16 or bf16.
FULMEN_DEVICE float load_float(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                  : __uint_as_float(std::uint32_t{bits} << 16);
}

/// From those, e4m3 or int8.
FULMEN_DEVICE float load_number(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::kInt8) return static_cast<const std::int8_t*>(data)[index];
  if (dtype != DType::kFloat8E4M3) return load_float(data, dtype, index);
  return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(data)[index]);
}

/// To fp32, fp16 or bf16.
FULMEN_DEVICE void store_float(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  }
}

/// Rounds to the nearest e4m3 values, saturating; the first goes in the low byte.
FULMEN_DEVICE std::uint32_t pack_fp8_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

/// Four e4m3 values as two pairs of T, exactly.
template <typename T>
FULMEN_DEVICE uint2 dequantize_fp8(std::uint32_t bytes) {
  uint2 pairs;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
#else
  // The same exponent and fraction in fp16 are 2^8 too small. Only NaN carries out of its 7 bits,
  // and so gets fp16's highest exponent.
  constexpr std::uint32_t kTops = 0x80808080U;
  const std::uint32_t sizes = bytes & ~kTops;
  const std::uint32_t marked = sizes | ((sizes + 0x01010101U) & kTops);
  const std::uint32_t high = (bytes & kTops) | (marked >> 1 & ~kTops);
  const std::uint32_t low = bytes << 7 & kTops;
  pairs = {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
  asm("mul.f16x2 %0, %0, %2; mul.f16x2 %1, %1, %2;"
      : "+r"(pairs.x), "+r"(pairs.y)
      : "r"(0x5c005c00U));
#endif
  if constexpr (std::is_same_v<T, __half>) return pairs;
  // Nothing converts straight to bf16. The floats' low halves are zero, so they need no rounding.
  const auto to_bf16 = [](std::uint32_t halves) {
    const float2 floats = unpack_pair<__half>(halves);
    return __byte_perm(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632);
  };
  return {to_bf16(pairs.x), to_bf16(pairs.y)};
}

/// The same for int8. Each byte, made positive, becomes the last bits of a large number, from which
/// the rest is then subtracted; that is faster than the conversion unit.
template <typename T>
FULMEN_DEVICE uint2 dequantize_int8(std::uint32_t bytes) {
  const std::uint32_t raised = bytes ^ 0x80808080U;
  if constexpr (std::is_same_v<T, __half>) {
    const auto pair = [&](std::uint32_t selector) {
      std::uint32_t halves = __byte_perm(raised, 0x64, selector);
      asm("sub.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x64806480U));
      return halves;
    };
    return {pair(0x4140), pair(0x4342)};
  } else {
    const auto one = [&](int i) {
      return __float_as_uint(__uint_as_float(__byte_perm(raised, 0x4b000000, 0x7650 + i)) -
                             8388736.0F);
    };
    return {__byte_perm(one(0), one(1), 0x7632), __byte_perm(one(2), one(3), 0x7632)};
  }
}

}  // namespace fulmen::kernels::cuda

// Scalar and warp-level arithmetic that every GPU generation shares.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#define FULMEN_DEVICE __device__ __forceinline__

namespace fulmen::kernels::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr unsigned kWholeWarp = 0xffffffffU;

FULMEN_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// Tells the compiler that all lanes hold the same value, so that it may use uniform registers
/// and knows that branches on it keep the warp together.
FULMEN_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

FULMEN_DEVICE bool any_lane(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }

// One instruction each; the standard functions add range checks for denormals.
FULMEN_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FULMEN_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FULMEN_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Rounds two floats to T, the first in the low half.
template <typename T>
FULMEN_DEVICE std::uint32_t pack_pair(float low, float high) {
  std::uint32_t pair;
#if __CUDA_ARCH__ < 800
  if constexpr (std::is_same_v<T, __half>) {
    pair = __half_as_ushort(__float2half_rn(low)) | __half_as_ushort(__float2half_rn(high)) << 16U;
  } else {
    pair = __bfloat16_as_ushort(__float2bfloat16_rn(low)) |
           __bfloat16_as_ushort(__float2bfloat16_rn(high)) << 16U;
  }
#else
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#endif
  return pair;
}

template <typename T>
FULMEN_DEVICE float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(&pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

// A quad is the four lanes that share a row of a tensor-core fragment.
FULMEN_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}
FULMEN_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

}  // namespace fulmen::kernels::cuda

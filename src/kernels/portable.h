// Index maths is written once, for the host and the GPU, so that it is tested without a GPU.
#pragma once

#ifdef __CUDACC__
#define FULMEN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FULMEN_HOST_DEVICE inline
#endif

namespace fulmen::kernels {

template <typename T>
FULMEN_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
FULMEN_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
FULMEN_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return min(max(value, low), high);
}

/// For a >= 0 and b > 0.
template <typename T>
FULMEN_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
FULMEN_HOST_DEVICE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace fulmen::kernels

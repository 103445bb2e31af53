// Folds over the lanes of a whole warp.
#pragma once

#include "kernels/cuda/device/numeric.cuh"

namespace fulmen::kernels::cuda {

template <typename T>
FULMEN_DEVICE T plus(T a, T b) {
  return a + b;
}

/// Every lane gets the same result.
template <typename T, typename Fold>
FULMEN_DEVICE T warp_fold(T x, Fold fold) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    x = fold(x, __shfl_xor_sync(kWholeWarp, x, distance));
  }
  return x;
}

/// Each lane gets the fold of those up to itself.
template <typename T, typename Fold>
FULMEN_DEVICE T warp_scan(T x, Fold fold) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kWholeWarp, x, distance);
    if (lane_index() >= distance) x = fold(x, below);
  }
  return x;
}

}  // namespace fulmen::kernels::cuda

// The arithmetic of RMSNorm, for all the kernels that have one.
#pragma once

#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace fulmen::kernels::cuda {

FULMEN_DEVICE float add_squares(const chunks::Values& x, float sum) {
#pragma unroll
  for (const float value : x.at) sum = fmaf(value, value, sum);
  return sum;
}

/// Over neighbouring lanes, a power of two of them. It gives the bits that a block would.
FULMEN_DEVICE float team_sum(float x, int team, unsigned lanes = kWholeWarp) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < team) x += __shfl_xor_sync(lanes, x, distance);
  }
  return x;
}

FULMEN_DEVICE float rms_factor(float squares, int count, float epsilon) {
  return rsqrtf(squares / static_cast<float>(count) + epsilon);
}

FULMEN_DEVICE float rounded_to(DType dtype, float x) {
  if (dtype == DType::kBFloat16) return __bfloat162float(__float2bfloat16_rn(x));
  return dtype == DType::kFloat16 ? __half2float(__float2half_rn(x)) : x;
}

}  // namespace fulmen::kernels::cuda

// Matrix products on Hopper.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/gemm.h"

namespace fulmen::kernels::sm90 {

/// Whether the tensor-core kernels can read this factor in place: an address and strides that are
/// multiples of 16 bytes, but for one unit stride. 8-bit and TF32 factors need K contiguous.
bool gemm_addressable(const GemmParams& params, const Matrix& factor, int rows);

/// False for fp32 without TF32, and when k is 0.
bool gemm_wants_tensor_cores(const GemmParams& params);

/// Takes any strides, with a slow general kernel when a factor isn't addressable.
void gemm(const GemmParams& params, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

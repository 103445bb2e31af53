// GEMM without tensor cores, on any GPU: exact fp32, and operands of any strides.
#pragma once

#include "kernels/params/gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Sums in the order of K, so it is batch-invariant.
void simt_gemm(const GemmParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

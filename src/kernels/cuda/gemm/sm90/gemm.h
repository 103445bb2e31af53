// GEMMs on Hopper.
#pragma once

#include "kernels/params/weight_gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

/// Takes any strides, with a slow SIMT kernel when an operand can't be read in place.
void gemm(const GemmParams& params, const cuda::Launch& launch);

/// Whether the same kernels can read a GEMM with groups or 4-bit weights.
bool takes(const WeightGemmParams& params);
void weight_gemm(const WeightGemmParams& params, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

// GEMMs on every GPU but Hopper.
#pragma once

#include <cstddef>

#include "kernels/params/gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm80 {

std::size_t gemm_workspace(const GemmParams& params, const cuda::Launch& launch);

/// The GPU has products of the operands' dtype. Takes any strides, with a slow SIMT kernel when a
/// operand can't be read in place.
void gemm(const GemmParams& params, void* workspace, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm80

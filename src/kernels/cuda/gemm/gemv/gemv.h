// GEMMs of few rows with a packed or grouped weight, on any GPU.
#pragma once

#include "kernels/cuda/gemm/matrix.h"

namespace fulmen::kernels::cuda {

/// Whether `gemv` can use the tensor cores: `a` has 16 bits, and both operands are read along K in
/// aligned pieces of 16 bytes.
inline bool gemv_uses_tensor_cores(const GemmParams& params) {
  // A lane reads FP4's block scales of 32 elements at once.
  const int group = params.format.group;
  if (params.format.element == WeightElement::kE2m1 && params.k > group &&
      !lies_in_runs(params.block_scales, 0, 32 / group)) {
    return false;
  }
  return size_of(params.a.dtype) == 2 && lies_in_runs(params.a, params.k, 8) &&
         lies_in_runs(params.b, params.k / params.format.packing, 16 / size_of(params.b.dtype));
}

/// Takes any strides. A row's bits never depend on the other rows.
void gemv(const GemmParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

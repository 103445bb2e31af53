// Copies and quantises matrices. Free of CUDA's headers.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/gemm.h"

namespace fulmen::kernels::cuda {

/// Both have the same dtype, and any strides.
void copy_matrix(const Matrix& source, const Matrix& target, int batch, int rows, int columns,
                 const Launch& launch);

void quantize(const QuantizeParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

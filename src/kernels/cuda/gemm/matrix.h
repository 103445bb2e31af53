// How a matrix lies, and the kernel that copies one. Free of CUDA's headers.
#pragma once

#include <cstdint>

#include "kernels/params/gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Whether rows of so many columns can be moved `run` elements at a time.
inline bool lies_in_runs(const Matrix& matrix, int columns, int run) {
  return matrix.column_stride == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % (run * size_of(matrix.dtype)) == 0 &&
         (matrix.batch_stride | matrix.row_stride | columns) % run == 0;
}

/// Both have the same dtype, and any strides.
void copy_matrix(const Matrix& source, const Matrix& target, int batch, int rows, int columns,
                 const Launch& launch);

}  // namespace fulmen::kernels::cuda

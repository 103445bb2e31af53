// Reads parts of the caller's matrices into fp32 tiles.
#pragma once

#include <cstddef>
#include <utility>

#include "kernels/cpu/simd/isa.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cpu {

/// Part of one row.
inline Elements elements_at(const Matrix& matrix, int batch, int row, Range columns) {
  const std::int64_t bytes = matrix.offset(batch, row, columns.begin) * size_of(matrix.dtype);
  return {static_cast<std::byte*>(matrix.data) + bytes, matrix.column_stride, columns.size(),
          matrix.dtype};
}

/// Part of one matrix of a batch.
inline ElementRows rows_at(const Matrix& matrix, int batch, Range rows, Range columns) {
  return {elements_at(matrix, batch, rows.begin, columns), matrix.row_stride, rows.size(),
          rows.size()};
}

inline Matrix transposed(Matrix matrix) {
  std::swap(matrix.row_stride, matrix.column_stride);
  return matrix;
}

/// Whether the matrix is better read column by column.
inline bool lies_in_columns(const Matrix& matrix) {
  return matrix.row_stride == 1 && matrix.column_stride != 1;
}

}  // namespace fulmen::kernels::cpu

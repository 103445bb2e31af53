// How the layers' kernels move rows: a block takes one, and a thread chunks of eight elements of
// it.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/copy_chunks.cuh"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cuda::rows {

using chunks::Bits;
using chunks::kSize;
using chunks::Values;

inline constexpr int kMostThreads = 1024;

/// It follows from the row's length alone, so a row's bits don't depend on the batch.
inline int threads_for(int columns) {
  return min(round_up(ceil_div(columns, kSize), 32), kMostThreads);
}

/// Up to eight columns of a row. Those past its end read as zeros.
template <bool kWhole = false>
class Chunk {
 public:
  FULMEN_DEVICE Chunk(int batch, int row, int first, int columns)
      : place_{batch, row, 0, first, clamped(columns - first, 0, int{kSize}), 1, 0} {}

  FULMEN_DEVICE int count() const { return place_.count; }

  /// An absent matrix reads as zeros too.
  FULMEN_DEVICE Bits fetch(const Matrix& matrix) const {
    return matrix.data != nullptr ? chunks::load<kWhole>(tensor_of(matrix), place_) : Bits{};
  }
  FULMEN_DEVICE Values read(const Matrix& matrix) const {
    return chunks::to_float(fetch(matrix), matrix.dtype);
  }
  FULMEN_DEVICE void prefetch(const Matrix& matrix) const {
    if (count() == 0) return;
    prefetch_at(static_cast<const char*>(matrix.data) +
                matrix.offset(place_.batch, place_.row, place_.first) * size_of(matrix.dtype));
  }
  FULMEN_DEVICE void write(const Matrix& matrix, const Values& values) const {
    chunks::store<kWhole>(tensor_of(matrix), place_, values);
  }

 private:
  static FULMEN_DEVICE HeadTensor tensor_of(const Matrix& matrix) {
    const std::int64_t step = kWhole ? 1 : matrix.column_stride;
    return {matrix.data, matrix.batch_stride, matrix.row_stride, 0, step, matrix.dtype};
  }

  chunks::Place place_;
};

}  // namespace fulmen::kernels::cuda::rows

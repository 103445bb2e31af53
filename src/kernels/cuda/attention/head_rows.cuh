// One head's rows of one sequence, in an `addressable` tensor.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/numeric.cuh"
#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

template <typename T>
struct HeadRows {
  const T* data;
  std::int64_t stride;
  int rows;
  int dim;

  /// Of k or v, or else of q or dout.
  template <bool kKeys>
  static FULMEN_DEVICE HeadRows of(const HeadTensor& tensor, const Sequence& sequence, int head,
                                   int dim) {
    return {tensor.at<T>(sequence.batch, kKeys ? sequence.k_start : sequence.q_start, head),
            tensor.row_stride, kKeys ? sequence.k_len : sequence.q_len, dim};
  }

  FULMEN_DEVICE HeadRows from(int row) const {
    return {data + row * stride, stride, rows - row, dim};
  }

  /// How many of the 16 bytes from an element on exist.
  FULMEN_DEVICE int chunk_bytes(int row, int column) const {
    return row < rows ? clamped((dim - column) * static_cast<int>(sizeof(T)), 0, 16) : 0;
  }
};

}  // namespace fulmen::kernels::cuda

// Vectors of the caller's tensors, as the vector routines take them.
#pragma once

#include <cstddef>

#include "kernels/cpu/simd/isa.h"
#include "kernels/params/attention.h"

namespace fulmen::kernels::cpu {

inline Elements vector_at(const HeadTensor& tensor, int batch, int row, int head, Range dims) {
  const std::int64_t offset = tensor.offset(batch, row, head) + dims.begin * tensor.dim_stride;
  return {static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype), tensor.dim_stride,
          dims.size(), tensor.dtype};
}

}  // namespace fulmen::kernels::cpu

// Whether a kernel may move a tensor's elements several at a time.
#pragma once

#include <cstdint>

#include "kernels/params/attention.h"

namespace fulmen::kernels::cuda {

/// Whether vectors of `dim` elements consist of whole, aligned runs of `count`. True if absent.
inline bool lies_in_runs(const HeadTensor& tensor, int dim, int count) {
  if (tensor.data == nullptr) return true;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  return tensor.dim_stride == 1 && address % (count * size_of(tensor.dtype)) == 0 &&
         (tensor.batch_stride | tensor.row_stride | tensor.head_stride | dim) % count == 0;
}

}  // namespace fulmen::kernels::cuda

// A decode step's states were last used a whole step ago, so its kernels ask L2 for them while the
// kernel before still runs.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/params/linear_attention.h"

namespace fulmen::kernels::cuda {

/// The slots may still be changing, so they are read past L1, and serve for nothing else.
FULMEN_DEVICE int guess_slot(const StatePool& pool, int sequence) {
  const IndexList& slots = pool.slots;
  if (pool.size == 0) return -1;
  const int slot = slots.data != nullptr ? __ldcg(slots.data + sequence * slots.stride) : sequence;
  return slot < pool.size ? slot : -1;
}

FULMEN_DEVICE void prefetch_element(const HeadTensor& tensor, int batch, int row, int head,
                                    int dim) {
  prefetch_at(static_cast<const char*>(tensor.data) +
              (tensor.offset(batch, row, head) + dim * tensor.dim_stride) * size_of(tensor.dtype));
}

}  // namespace fulmen::kernels::cuda

// The append to a paged cache, on any GPU. Every tensor may have any strides.
#pragma once

#include "kernels/params/paged_attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// RMSNorms of the first heads among those of q, k and v. They come before the rotation, and are
/// rounded to the tokens' dtype. The weights are read while earlier kernels may still be running.
struct HeadNorms {
  HeadTensor weights;  ///< A row for each.
  int heads = 0;
  float epsilon = 0;
};

bool append_takes(const AppendParams& params, int value_dim, const HeadNorms& norms);
void append_kv(const AppendParams& params, int value_dim, const Launch& launch,
               const HeadNorms& norms = {});

}  // namespace fulmen::kernels::cuda

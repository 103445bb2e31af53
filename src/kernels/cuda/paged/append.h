// The append to a paged cache, on any GPU. Every tensor may have any strides.
#pragma once

#include "kernels/params/paged_attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void append_kv(const AppendParams& params, int value_dim, const Launch& launch);

}  // namespace fulmen::kernels::cuda

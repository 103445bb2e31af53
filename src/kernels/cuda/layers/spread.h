// Logits over some tokens, as logits over all. Free of CUDA's headers.
#pragma once

#include "kernels/params/spread.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void spread_logits(const SpreadParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

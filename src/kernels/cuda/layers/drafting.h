// The small kernels that only drafters need. Free of CUDA's headers.
#pragma once

#include "kernels/params/drafting.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void spread_logits(const SpreadParams& params, const Launch& launch);
void rescore_logits(const RescoreParams& params, const Launch& launch);
void block_conv(const BlockConvParams& params, const Launch& launch);
void score_path(const PathParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

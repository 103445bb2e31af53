// Free of CUDA's headers.
#pragma once

#include "kernels/params/rounds.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void look_up_drafts(const NgramParams& params, const Launch& launch);
void patch_inputs(const PatchParams& params, const Launch& launch);
void accept_drafts(const AcceptParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

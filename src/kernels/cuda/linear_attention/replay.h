// Free of CUDA's headers.
#pragma once

#include "kernels/params/replay.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void replay_states(const ReplayParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

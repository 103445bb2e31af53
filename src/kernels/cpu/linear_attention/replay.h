#pragma once

#include "kernels/params/replay.h"

namespace fulmen::kernels::cpu {

void replay_states(const ReplayParams& params, int threads);

}  // namespace fulmen::kernels::cpu

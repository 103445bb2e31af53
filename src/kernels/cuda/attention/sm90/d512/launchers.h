// The launchers for wide heads. CMake compiles each for each dtype as a unit of its own.
#pragma once

#include "kernels/params/attention.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90::d512 {

template <typename T, bool kScoreMod>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch);

template <typename T, bool kScoreMod>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90::d512

// The small kernels' launchers. CMake compiles each dtype and head dim as a unit of its own.
#pragma once

#include "kernels/cuda/attention/small/config.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::small {

template <typename T, int kHeadDim>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const ForwardPlan& plan, const cuda::Launch& launch);

template <typename T, int kHeadDim>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const BackwardPlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::small

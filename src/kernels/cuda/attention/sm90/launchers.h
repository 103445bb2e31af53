// The attention kernels' launchers. CMake compiles each dtype and head dim as a unit of its own.
#pragma once

#include "kernels/cuda/attention/score_mod/score_class.h"
#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch);

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

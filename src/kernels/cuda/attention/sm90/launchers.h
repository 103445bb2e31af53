// The attention kernels' launchers. CMake compiles each dtype and head dim as a unit of its own.
#pragma once

#include "kernels/cuda/attention/score_mod/score_class.h"
#include "kernels/cuda/attention/sm90/backward/config.h"
#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

struct ForwardPlan {
  bool tall = false;  ///< For the head dims that have a second plain build.
  int splits = 1;     ///< Of each tile's keys.
};

struct BackwardPlan {
  DqMethod dq = DqMethod::kSecondPass;
  int dq_splits = 1;  ///< Of the keys of each tile of queries, in two passes.
};

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const ForwardPlan& plan, const cuda::Launch& launch);

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const BackwardPlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

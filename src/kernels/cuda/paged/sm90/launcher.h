// The unified kernel's launcher. CMake compiles each dtype and head dim as a unit of its own.
#pragma once

#include "kernels/cuda/paged/sm90/config.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

template <typename T, int kHeadDim>
void launch_paged(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                  const UnifiedPlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

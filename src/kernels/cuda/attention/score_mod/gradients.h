// The gradients of the bias and of the sinks, for every backward kernel.
#pragma once

#include <cstddef>

#include "kernels/cuda/attention/score_mod/bias_sums.h"
#include "kernels/params/attention.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

// At least one of the two is asked for. The inputs are as attention/kernels.h says, except that
// there may be no queries or no keys. This runs after the backward kernels, and reuses their
// workspace.
std::size_t score_mod_gradients_workspace(const AttentionBackwardParams& params,
                                          const ScoreModParams& mod_params,
                                          const ScoreModGradients& gradients, const Launch& launch);
/// `faster` may be null.
void score_mod_gradients(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                         const ScoreModGradients& gradients, BiasKernel faster,
                         const Launch& launch);

}  // namespace fulmen::kernels::cuda

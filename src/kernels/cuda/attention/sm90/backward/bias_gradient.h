// The gradient of the bias on Hopper.
#pragma once

#include "kernels/cuda/attention/score_mod/bias_sums.h"

namespace fulmen::kernels::sm90 {

/// A BiasKernel. It takes 16-bit inputs, and a gradient that is summed over neither queries nor
/// keys.
bool try_bias_gradient(const cuda::BiasArguments& sums, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

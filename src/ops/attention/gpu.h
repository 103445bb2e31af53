// Runs attention on a GPU: chooses a kernel, stages what it can't address, takes
// workspace, launches.
#pragma once

#include "fulmen/backend.h"
#include "fulmen/tensor.h"
#include "kernels/params/attention.h"
#include "kernels/params/score_mod.h"
#include "ops/checks.h"

namespace fulmen::ops {

void run_on_gpu(const Checks& check, Backend backend, kernels::AttentionForwardParams params,
                kernels::ScoreModParams mod_params, const Context& context);
void run_on_gpu(const Checks& check, Backend backend, kernels::AttentionBackwardParams params,
                kernels::ScoreModParams mod_params, const kernels::ScoreModGradients& further,
                const Context& context);

}  // namespace fulmen::ops

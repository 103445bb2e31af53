// Runs paged attention on a GPU: chooses a kernel, takes workspace, launches.
#pragma once

#include "fulmen/backend.h"
#include "fulmen/tensor.h"
#include "kernels/params/paged_attention.h"
#include "kernels/params/score_mod.h"
#include "ops/checks.h"

namespace fulmen::ops {

void run_on_gpu(const Checks& check, Backend backend, kernels::PagedAttentionParams params,
                const kernels::ScoreModParams& mod_params, const Context& context);

}  // namespace fulmen::ops

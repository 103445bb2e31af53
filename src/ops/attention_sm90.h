// Runs attention on the Hopper kernels: stages what TMA can't address, takes workspace, launches.
#pragma once

#include "fulmen/tensor.h"
#include "kernels/attention.h"
#include "kernels/paged_attention.h"
#include "ops/checks.h"

namespace fulmen::ops {

void run_on_sm90(const Checks& check, kernels::AttentionForwardParams params,
                 const Context& context);
void run_on_sm90(const Checks& check, kernels::AttentionBackwardParams params,
                 const Context& context);
void run_on_sm90(const Checks& check, kernels::PagedAttentionParams params, const Context& context);

}  // namespace fulmen::ops

// The CPU's kernels for linear attention. They run token by token, and so are batch-invariant.
#pragma once

#include "kernels/params/linear_attention.h"

namespace fulmen::kernels::cpu {

void delta_rule_forward(const DeltaForwardParams& params, int threads);
void delta_rule_backward(const DeltaBackwardParams& params, int threads);
void causal_conv_silu(const CausalConvParams& params, int threads);

}  // namespace fulmen::kernels::cpu

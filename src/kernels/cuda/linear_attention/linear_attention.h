// Linear attention on every GPU. Free of CUDA's headers.
#pragma once

#include <cstddef>

#include "kernels/params/linear_attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// In bytes.
std::size_t delta_rule_workspace(const DeltaForwardParams& params, const Launch& launch);
std::size_t delta_rule_workspace(const DeltaBackwardParams& params, const Launch& launch);

void delta_rule_forward(const DeltaForwardParams& params, const Launch& launch);
void delta_rule_backward(const DeltaBackwardParams& params, const Launch& launch);
void causal_conv_silu(const CausalConvParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

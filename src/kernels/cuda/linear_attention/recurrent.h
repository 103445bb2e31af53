// The gated delta rule's kernels that run token by token. They take any problem.
#pragma once

#include <cstddef>

#include "kernels/params/linear_attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Takes the sequences of up to `longest` rows, and clears the spare rows.
void recurrent_forward(const DeltaForwardParams& params, int longest, const Launch& launch);

std::size_t recurrent_backward_workspace(const DeltaProblem& problem, const Launch& launch);
void recurrent_backward(const DeltaBackwardParams& params, const Launch& launch);

/// Follows either backward pass, which may leave anything in the spare rows.
void clear_spare_gradients(const DeltaBackwardParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

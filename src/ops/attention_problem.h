// From attention's inputs and options to the problem that kernels solve.
#pragma once

#include "fulmen/attention.h"
#include "kernels/attention.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// Checks q, k, v and the options, all but the values inside index lists.
kernels::AttentionProblem attention_problem(const Checks& check, const TensorView& q,
                                            const TensorView& k, const TensorView& v,
                                            const AttentionOptions& options);

}  // namespace fulmen::ops

// From the options that go beyond plain attention to what kernels take.
#pragma once

#include "fulmen/attention.h"
#include "fulmen/paged_attention.h"
#include "kernels/params/score_mod.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// The inputs have been checked, and gave `problem`. The result's value dim is never 0.
kernels::ScoreModParams attention_score_mod(const Checks& check,
                                            const kernels::AttentionProblem& problem,
                                            const TensorView& v, const AttentionOptions& options,
                                            const Context& context);
kernels::ScoreModParams paged_score_mod(const Checks& check,
                                        const kernels::AttentionProblem& problem,
                                        const TensorView& v_pages,
                                        const PagedAttentionOptions& options);

/// The options have been checked.
kernels::ScoreModGradients score_mod_gradients(const Checks& check, const AttentionOptions& options,
                                               const AttentionGradients& gradients);

}  // namespace fulmen::ops

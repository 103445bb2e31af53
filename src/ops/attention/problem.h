// From attention's inputs and options to the problem that kernels solve.
#pragma once

#include <cmath>
#include <string>

#include "fulmen/attention.h"
#include "kernels/params/attention.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// Checks that `list` is int32 with one axis, which `layout` names.
kernels::IndexList index_list(const Checks& check, Argument list, const char* layout);
/// As index_list, for cu_seqlens.
kernels::IndexList offset_list(const Checks& check, Argument offsets);

/// The checked scale, or its default.
float scale_of(const Checks& check, std::optional<float> scale, int head_dim);

/// For a number that multiplies stored values.
template <typename... Name>
void check_scale(const Checks& check, float scale, const Name&... name) {
  if (scale > 0 && std::isfinite(scale)) return;
  check.bad_value(name..., " is ", std::to_string(scale),
                  "; expected a positive, finite float32 number");
}

/// Checks the window, and sets which keys each of the problem's queries sees.
void set_window(const Checks& check, Window window, bool causal,
                std::optional<std::int64_t> q_offset, kernels::AttentionProblem& problem);

/// Checks q, k, v and the options, all but the values inside index lists.
kernels::AttentionProblem attention_problem(const Checks& check, const TensorView& q,
                                            const TensorView& k, const TensorView& v,
                                            const AttentionOptions& options);

}  // namespace fulmen::ops

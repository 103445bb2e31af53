// Remembers the plans of recent GEMMs. Ranking a hundred candidates takes the host longer than a
// small GEMM takes the GPU, and programs repeat their shapes.
#pragma once

#include "ops/gemm/plan.h"

namespace fulmen::ops {

/// What plan_gemm gives. Each thread has a cache of its own.
GemmPlan cached_plan(const kernels::GemmParams& params, const GemmDevice& device);

}  // namespace fulmen::ops

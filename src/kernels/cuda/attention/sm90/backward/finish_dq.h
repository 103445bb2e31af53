// The last kernel of a backward pass that summed dq in memory.
#pragma once

#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

/// Scales and rounds `dq_sums`, which are DqParts, into dq.
void finish_dq(const AttentionBackwardParams& params, const cuda::PaddedRows& rows,
               const float* dq_sums, int sum_columns, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

// The memory-bound kernel before the backward pass's GEMMs.
#pragma once

#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Fills in every padded row's statistics, and clears `dq_sums`, which has `sum_columns` floats for
/// each padded row; that may be 0. Blocks of rows are multiples of 32.
void prepare_queries(const AttentionBackwardParams& params, int value_dim,
                     const QueryStatistics& statistics, float* dq_sums, int sum_columns,
                     const Launch& launch);

}  // namespace fulmen::kernels::cuda

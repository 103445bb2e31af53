// The memory-bound kernels before and after the backward pass's products.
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

/// Adds, in a fixed order, the `splits` fp32 parts of each vector of `target`. `parts` is
/// contiguous [batch, row, head, split, dim]. With no splits, it writes zeros.
void add_splits(const float* parts, int splits, const HeadTensor& target, const HeadShape& shape,
                const Launch& launch);

}  // namespace fulmen::kernels::cuda

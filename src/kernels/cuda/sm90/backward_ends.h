// The memory-bound kernels before and after the backward pass's products.
#pragma once

#include "kernels/attention.h"
#include "kernels/cuda/common/padded_rows.h"
#include "kernels/cuda/launch.h"

namespace fulmen::kernels::sm90 {

/// Fills in every padded row's statistics, and clears `dq_sums`, which has `sum_columns` floats for
/// each padded row; that may be 0. Blocks of rows are multiples of 32.
void prepare_queries(const AttentionBackwardParams& params, const cuda::QueryStatistics& statistics,
                     float* dq_sums, int sum_columns, const cuda::Launch& launch);

/// Scales and rounds `dq_sums`, which are DqParts, into dq.
void finish_dq(const AttentionBackwardParams& params, const cuda::PaddedRows& rows,
               const float* dq_sums, int sum_columns, const cuda::Launch& launch);

/// Adds, in a fixed order, the `splits` fp32 parts of each vector of `target`. `parts` is
/// contiguous [batch, row, head, split, dim]. With no splits, it writes zeros.
void add_splits(const float* parts, int splits, const HeadTensor& target, const HeadShape& shape,
                const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

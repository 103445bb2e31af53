// The append to a paged cache, after the norms of its heads.
#pragma once

#include "fulmen/paged_attention.h"
#include "ops/layers/layers.h"

namespace fulmen::ops {

/// `add_and_norm` of `heads`, [T, H, D], in place, and then `append_kv`. Those are the heads of q,
/// then of k, and perhaps of v, and the RMSNorm has a row of weights for each.
///
/// A GPU mostly takes one launch, which leaves k and v as they were, and sums in an order of its
/// own.
void norm_and_append(const TensorView& heads, const Norm& norm, const TensorView& k,
                     const TensorView& v, const PagedCache& cache, const AppendOptions& options,
                     const Context& context);

}  // namespace fulmen::ops

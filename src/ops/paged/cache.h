// From a paged cache's tensors to what kernels take, and checks of the values inside them.
#pragma once

#include <optional>

#include "fulmen/paged_attention.h"
#include "kernels/params/paged_attention.h"
#include "kernels/sequence.h"
#include "ops/checks.h"
#include "ops/host_copies.h"

namespace fulmen::ops {

/// The sequences of a call's new tokens.
struct TokenBatch {
  int sequences = 0;
  kernels::IndexList offsets;  ///< Absent unless the tokens are packed.
};

/// Checks `tokens`, which is q or k, and its cu_seqlens, all but the values inside.
TokenBatch token_batch(const Checks& check, Argument tokens, const char* offsets_name,
                       const std::optional<TensorView>& offsets);

/// Checks the cache against `tokens`, all but its number of heads and the values inside it.
kernels::PagePools page_pools(const Checks& check, const PagedCache& cache, Argument tokens,
                              int sequences, const CacheScale& k_scale, const CacheScale& v_scale);

Backend paged_backend(const Checks& check, Backend option);

/// The checks below read host memory.
void bring_to_host(HostCopies& host, kernels::PagePools& pools, int sequences, int kv_heads);

/// Throws unless every scale is positive and finite, and every length fits its row of the table.
void check_lengths_and_scales(const Checks& check, const kernels::PagePools& pools, int sequences,
                              int kv_heads);

/// Throws unless these positions of a sequence, all within its length, lie in pages of the pool.
void check_pages(const Checks& check, const kernels::PageTable& table, int sequence,
                 kernels::Range positions);

}  // namespace fulmen::ops

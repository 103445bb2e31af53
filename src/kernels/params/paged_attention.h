// The contract between the operations and the paged kernels of every backend.
//
// The operations have checked every shape and dtype. Lengths and page numbers are not checked:
// kernels read them through pages.h, which keeps them in bounds.
#pragma once

#include <cstdint>

#include "kernels/params/attention.h"
#include "kernels/portable.h"

namespace fulmen::kernels {

/// What multiplies the stored values of each key/value head: `values` if present, else `value`.
struct HeadScale {
  const float* values = nullptr;  ///< On the tensors' device.
  std::int64_t stride = 0;
  float value = 1.0F;

  FULMEN_HOST_DEVICE float operator[](int kv_head) const {
    return values != nullptr ? values[kv_head * stride] : value;
  }
};

/// Where each sequence's positions lie in the pools.
struct PageTable {
  const std::int32_t* entries = nullptr;  ///< [sequence, entry]
  std::int64_t sequence_stride = 0;
  std::int64_t entry_stride = 1;
  IndexList lengths;  ///< With the new tokens.
  int pages = 0;
  int page_size = 1;
  /// The positions that a row of the table covers, up to kMaxExtent. 0 if there are no pages.
  int capacity = 0;
};

struct PagePools {
  HeadTensor k, v;  ///< [page, slot, head, dim], both of the tokens' dtype or both e4m3.
  HeadScale k_scale, v_scale;
  PageTable table;
};

/// `out` has at least one element. Kernels write every row of `out` and `lse`, the spare rows
/// outside all packed sequences too (0 and -inf).
struct PagedAttentionParams {
  AttentionProblem problem;  ///< Its k_rows, cu_seqlens_k and query offsets are unused.
  HeadTensor q;
  PagePools cache;
  HeadTensor out;  ///< q's dtype or fp32.
  RowTensor lse;   ///< Optional.
  bool batch_invariant = false;
  void* workspace = nullptr;
};

inline HeadShape pool_shape(const PagedAttentionParams& params) {
  return {params.cache.table.pages, params.cache.table.page_size, params.problem.kv_heads,
          params.problem.head_dim};
}

/// The tables of a rotary embedding, with positions on the row axis. Absent when `pairs` is 0.
struct Rotary {
  HeadTensor cos, sin;
  int positions = 0;
  int pairs = 0;
  bool interleaved = false;
};

/// k has at least one element. A token that has no slot is not written to the cache. Kernels write
/// every row of `q_out`, the spare rows too (0).
struct AppendParams {
  HeadShape shape;  ///< Of k and v.
  int sequences = 0;
  IndexList cu_seqlens;
  HeadTensor k, v;
  PagePools cache;
  Rotary rotary;
  int q_heads = 0;      ///< 0 without queries.
  HeadTensor q, q_out;  ///< May be the same memory.
};

}  // namespace fulmen::kernels

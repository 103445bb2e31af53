// Which calls the kernel for latent attention (MLA) takes, and its launcher.
#pragma once

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/paged/workspace.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

inline constexpr int kLatentRows = 64;
inline constexpr int kLatentKeyShift = 6;
/// The rows of a page that one TMA instruction brings.
inline constexpr int kLatentBoxRows = 8;

/// Whether a key starts with its value, so that one block serves as both.
inline bool values_lie_in_keys(const PagedAttentionParams& params,
                               const ScoreModParams& mod_params) {
  const HeadTensor& k = params.cache.k;
  const HeadTensor& v = params.cache.v;
  return mod_params.value_dim <= params.problem.head_dim && k.data == v.data &&
         k.batch_stride == v.batch_stride && k.row_stride == v.row_stride &&
         k.head_stride == v.head_stride && k.dim_stride == v.dim_stride;
}

inline bool suits_latent(const PagedAttentionParams& params, const ScoreModParams& mod_params) {
  const HeadShape pool = pool_shape(params);
  const int capacity = params.cache.table.capacity;
  return !params.batch_invariant && params.problem.head_dim > kMaxHeadDim &&
         params.problem.head_dim % 64 == 0 && values_lie_in_keys(params, mod_params) &&
         size_of(params.cache.k.dtype) == 2 && cuda::addressable(params.cache.k, pool) &&
         capacity > 0 && (pool.rows % kLatentBoxRows == 0 || capacity == pool.rows);
}

struct LatentPlan {
  cuda::PagedPlan schedule;
  cuda::PagedWorkspace workspace;

  LatentPlan(const PagedAttentionParams& params, int multiprocessors)
      : schedule(params, kLatentKeyShift, multiprocessors, {.tile = kLatentRows, .item_cost = 2}),
        workspace(schedule, kMaxWideHeadDim) {}
};

template <typename T>
void launch_latent(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                   const LatentPlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

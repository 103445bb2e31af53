// Picks the paged kernels for a call, and sizes their workspace.
#include <cstdint>

#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/paged/decode/decode.h"
#include "kernels/cuda/paged/sm90/launcher.h"

namespace fulmen::kernels::sm90 {
namespace {

using Route = cuda::PagedRoute;

/// A single key/value head with more query heads than a tile has rows, as in latent attention, acts
/// as several at the same address. Their blocks then read the same keys at the same time.
PagedAttentionParams with_groups_that_fit(PagedAttentionParams params, int tile_rows) {
  AttentionProblem& problem = params.problem;
  const int copies = ceil_div(problem.heads, tile_rows);
  if (problem.kv_heads > 1 || problem.heads % copies != 0) return params;
  problem.kv_heads = copies;
  PagePools& cache = params.cache;
  cache.k.head_stride = cache.v.head_stride = cache.k_scale.stride = cache.v_scale.stride = 0;
  return params;
}

/// Calls visit<T, D>(params, plan) for the mixed kernel's build.
template <typename Visit>
void with_mixed(const PagedAttentionParams& params, const AttentionVariant& variant, Route route,
                const cuda::Launch& launch, const Visit& visit) {
  if (!route.mixed) return;
  cuda::with_kernel<FULMEN_HEAD_DIMS, kMaxWideKeyDim>(
      params.q.dtype, greater(params.problem.head_dim, variant.value_dim),
      [&]<typename T, int kHeadDim>() {
        constexpr PagedConfig kConfig = paged_config(kHeadDim);
        const PagedAttentionParams fitted = with_groups_that_fit(params, kConfig.tile_rows());
        visit.template operator()<T, kHeadDim>(
            fitted, MixedPlan(fitted, kConfig, route.least_mixed_rows(), launch.multiprocessors));
      });
}

std::size_t paged_attention_workspace(const PagedAttentionParams& params,
                                      const AttentionVariant& variant, const cuda::Launch& launch) {
  const Route route = cuda::route_of(params, variant);
  std::size_t bytes = route.few_rows ? cuda::few_rows_workspace(params, launch) : 0;
  with_mixed(params, variant, route, launch,
             [&]<typename, int>(const PagedAttentionParams&, const MixedPlan& plan) {
               bytes = greater(bytes, plan.workspace.bytes + plan.fold_bytes);
             });
  return bytes;
}

void paged_attention(const PagedAttentionParams& params, const AttentionVariant& variant,
                     const cuda::Launch& launch) {
  const Route route = cuda::route_of(params, variant);
  if (route.few_rows) cuda::launch_few_rows(params, variant, launch);
  with_mixed(
      params, variant, route, launch,
      [&]<typename T, int kHeadDim>(const PagedAttentionParams& fitted, const MixedPlan& plan) {
        launch_paged<T, kHeadDim>(fitted, variant, plan, launch);
      });
}

}  // namespace

cuda::PagedFamily paged_family() { return {paged_attention_workspace, paged_attention}; }

}  // namespace fulmen::kernels::sm90

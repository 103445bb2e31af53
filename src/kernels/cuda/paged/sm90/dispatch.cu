// Picks the paged kernels for a call, and sizes their workspace.
#include <cuda_fp8.h>

#include <cstdint>

#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/paged/route.h"
#include "kernels/cuda/paged/sm90/latent.h"
#include "kernels/cuda/paged/sm90/launcher.h"
#include "kernels/cuda/paged/sm90/swap_ab/plan.h"

namespace fulmen::kernels::sm90 {
namespace {

/// A single key/value head with more query heads than a tile has rows, as in latent attention
/// (MLA), acts as several at the same address. Their blocks then read the same keys at the same
/// time.
PagedAttentionParams with_groups_that_fit(PagedAttentionParams params, int tile_rows) {
  AttentionProblem& problem = params.problem;
  const int copies = ceil_div(problem.heads, tile_rows);
  if (problem.kv_heads > 1 || problem.heads % copies != 0) return params;
  problem.kv_heads = copies;
  PagePools& cache = params.cache;
  cache.k.head_stride = cache.v.head_stride = cache.k_scale.stride = cache.v_scale.stride = 0;
  return params;
}

/// Which kernel takes the decode steps, and whether the unified kernel is left anything.
struct Route {
  cuda::PagedRoute common;
  bool swap_ab;  ///< In place of the common route's kernel for decode steps.
  int least_unified_rows;

  Route(const PagedAttentionParams& params, const ScoreModParams& mod_params,
        const cuda::Launch& launch)
      : common(cuda::route_of(params, mod_params, launch)),
        swap_ab(suits_swap_ab(params, mod_params, common)),
        least_unified_rows(swap_ab ? swap_ab_config(params).rows + 1
                                   : common.least_unified_rows()) {
    if (swap_ab) common.unified = cuda::most_rows(params.problem) >= least_unified_rows;
  }
};

/// Calls visit<T, D>(params, plan) for the unified kernel's build.
template <typename Visit>
void with_unified(const PagedAttentionParams& params, const ScoreModParams& mod_params, Route route,
                  const cuda::Launch& launch, const Visit& visit) {
  if (!route.common.unified) return;
  cuda::with_kernel<FULMEN_HEAD_DIMS, kMaxWideKeyDim>(
      params.q.dtype, max(params.problem.head_dim, mod_params.value_dim),
      [&]<typename T, int kHeadDim>() {
        constexpr PagedConfig kConfig = paged_config(kHeadDim);
        const PagedAttentionParams fitted = with_groups_that_fit(params, kConfig.tile_rows());
        visit.template operator()<T, kHeadDim>(
            fitted, UnifiedPlan(fitted, kConfig, route.least_unified_rows, launch.multiprocessors));
      });
}

void run_swap_ab(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                 const cuda::Launch& launch) {
  const SwapAbPlan plan(params, launch.multiprocessors);
  cuda::with_kernel<64, 96, 128, 256>(
      params.q.dtype, params.problem.head_dim, [&]<typename T, int kHeadDim>() {
        if (plan.config.fp8) {
          launch_swap_ab<__nv_fp8_e4m3, kHeadDim>(params, mod_params, plan, launch);
        } else if constexpr (SwapAbConfig{kHeadDim}.exists()) {
          launch_swap_ab<T, kHeadDim>(params, mod_params, plan, launch);
        }
      });
}

std::size_t paged_attention_workspace(const PagedAttentionParams& params,
                                      const ScoreModParams& mod_params,
                                      const cuda::Launch& launch) {
  if (suits_latent(params, mod_params)) {
    return LatentPlan(with_groups_that_fit(params, kLatentRows), launch.multiprocessors)
        .workspace.bytes;
  }
  const Route route(params, mod_params, launch);
  std::size_t bytes = route.swap_ab ? SwapAbPlan(params, launch.multiprocessors).workspace.bytes
                                    : cuda::decode_workspace(route.common, params, launch);
  with_unified(params, mod_params, route, launch,
               [&]<typename, int>(const PagedAttentionParams&, const UnifiedPlan& plan) {
                 bytes = max(bytes, plan.workspace.bytes + plan.merge_bytes);
               });
  return bytes;
}

void paged_attention(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                     const cuda::Launch& launch) {
  if (suits_latent(params, mod_params)) {
    const PagedAttentionParams fitted = with_groups_that_fit(params, kLatentRows);
    return cuda::with_kernel<kMaxWideKeyDim>(
        params.q.dtype, params.problem.head_dim, [&]<typename T, int>() {
          launch_latent<T>(fitted, mod_params, {fitted, launch.multiprocessors}, launch);
        });
  }
  const Route route(params, mod_params, launch);
  if (route.swap_ab) {
    run_swap_ab(params, mod_params, launch);
  } else {
    cuda::launch_decode(route.common, params, mod_params, launch);
  }
  with_unified(
      params, mod_params, route, launch,
      [&]<typename T, int kHeadDim>(const PagedAttentionParams& fitted, const UnifiedPlan& plan) {
        launch_paged<T, kHeadDim>(fitted, mod_params, plan, launch);
      });
}

}  // namespace

cuda::PagedKernel paged_kernels() { return {paged_attention_workspace, paged_attention}; }

}  // namespace fulmen::kernels::sm90

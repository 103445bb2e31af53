// Picks the paged kernels for a call, and sizes their workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/paged/route.h"
#include "kernels/cuda/paged/sm80/plan.h"

namespace fulmen::kernels::sm80 {
namespace {

/// Calls visit<T, D>(plan) for the unified kernel's build.
template <typename Visit>
void with_unified(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                  cuda::PagedRoute route, const cuda::Launch& launch, const Visit& visit) {
  if (!route.unified) return;
  cuda::with_kernel<FULMEN_HEAD_DIMS>(params.q.dtype,
                                      max(params.problem.head_dim, mod_params.value_dim),
                                      [&]<typename T, int kHeadDim>() {
                                        visit.template operator()<T, kHeadDim>(UnifiedPlan::of(
                                            params, kHeadDim, route.least_unified_rows(), launch));
                                      });
}

std::size_t workspace(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                      const cuda::Launch& launch) {
  const cuda::PagedRoute route = cuda::route_of(params, mod_params, launch);
  std::size_t bytes = cuda::decode_workspace(route, params, launch);
  with_unified(params, mod_params, route, launch, [&]<typename, int>(const UnifiedPlan& plan) {
    bytes = max(bytes, plan.workspace.bytes + plan.merge_bytes);
  });
  return bytes;
}

void run(const PagedAttentionParams& params, const ScoreModParams& mod_params,
         const cuda::Launch& launch) {
  const cuda::PagedRoute route = cuda::route_of(params, mod_params, launch);
  cuda::launch_decode(route, params, mod_params, launch);
  with_unified(params, mod_params, route, launch,
               [&]<typename T, int kHeadDim>(const UnifiedPlan& plan) {
                 launch_paged<T, kHeadDim>(params, mod_params, plan, launch);
               });
}

}  // namespace

cuda::PagedKernel paged_kernels() { return {workspace, run}; }

}  // namespace fulmen::kernels::sm80

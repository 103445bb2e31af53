// Picks the paged kernels for a call, and sizes their workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/paged/decode/decode.h"
#include "kernels/cuda/paged/sm80/plan.h"

namespace fulmen::kernels::sm80 {
namespace {

/// Calls visit<T, D>(plan) for the mixed kernel's build.
template <typename Visit>
void with_mixed(const PagedAttentionParams& params, const AttentionVariant& variant,
                cuda::PagedRoute route, const cuda::Launch& launch, const Visit& visit) {
  if (!route.mixed) return;
  cuda::with_kernel<FULMEN_HEAD_DIMS>(params.q.dtype,
                                      greater(params.problem.head_dim, variant.value_dim),
                                      [&]<typename T, int kHeadDim>() {
                                        visit.template operator()<T, kHeadDim>(MixedPlan::of(
                                            params, kHeadDim, route.least_mixed_rows(), launch));
                                      });
}

std::size_t workspace(const PagedAttentionParams& params, const AttentionVariant& variant,
                      const cuda::Launch& launch) {
  const cuda::PagedRoute route = cuda::route_of(params, variant);
  std::size_t bytes = route.few_rows ? cuda::few_rows_workspace(params, launch) : 0;
  with_mixed(params, variant, route, launch, [&]<typename, int>(const MixedPlan& plan) {
    bytes = greater(bytes, plan.workspace.bytes + plan.fold_bytes);
  });
  return bytes;
}

void run(const PagedAttentionParams& params, const AttentionVariant& variant,
         const cuda::Launch& launch) {
  const cuda::PagedRoute route = cuda::route_of(params, variant);
  if (route.few_rows) cuda::launch_few_rows(params, variant, launch);
  with_mixed(params, variant, route, launch, [&]<typename T, int kHeadDim>(const MixedPlan& plan) {
    launch_paged<T, kHeadDim>(params, variant, plan, launch);
  });
}

}  // namespace

cuda::PagedFamily paged_family() { return {workspace, run}; }

}  // namespace fulmen::kernels::sm80

#include "kernels/cuda/paged/route.h"

#include "kernels/cuda/attention/dispatch.cuh"

namespace fulmen::kernels::cuda {

std::size_t decode_workspace(PagedRoute route, const PagedAttentionParams& params,
                             const Launch& launch) {
  if (route.decode == PagedRoute::Decode::kFewRows) return decode_workspace(params, launch);
  return route.decode == PagedRoute::Decode::kMultiRow
             ? MultiRowPlan(params, launch).workspace.bytes
             : 0;
}

void launch_decode(PagedRoute route, const PagedAttentionParams& params,
                   const ScoreModParams& mod_params, const Launch& launch) {
  if (route.decode == PagedRoute::Decode::kFewRows)
    launch_decode_kernels(params, mod_params, launch);
  if (route.decode != PagedRoute::Decode::kMultiRow) return;
  with_kernel<64, 96, 128, 256>(
      params.q.dtype, params.problem.head_dim, [&]<typename T, int kHeadDim>() {
        launch_multi_row<T, kHeadDim>(params, mod_params, {params, launch}, launch);
      });
}

}  // namespace fulmen::kernels::cuda

// Picks the launcher for a dtype, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/sm90/d512/config.h"
#include "kernels/cuda/attention/sm90/d512/launchers.h"

namespace fulmen::kernels::sm90 {
namespace {

std::size_t forward_workspace(const AttentionForwardParams& params,
                              const ScoreModParams& mod_params, const cuda::Launch&) {
  return cuda::order_bytes(params.problem, mod_params, d512::kTile.cut());
}

void forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
             const cuda::Launch& launch) {
  cuda::with_kernel<kMaxWideHeadDim>(
      params.q.dtype, params.problem.head_dim, [&]<typename T, int>() {
        (mod_params.modifies_scores() ? d512::launch_forward<T, true>
                                      : d512::launch_forward<T, false>)(params, mod_params, launch);
      });
}

std::size_t backward_workspace(const AttentionBackwardParams& params,
                               const ScoreModParams& mod_params, const cuda::Launch& launch) {
  return cuda::BackwardWorkspace(params, mod_params, d512::kCuts, launch.multiprocessors).bytes();
}

void backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
              const cuda::Launch& launch) {
  cuda::with_kernel<kMaxWideHeadDim>(
      params.q.dtype, params.problem.head_dim, [&]<typename T, int>() {
        (mod_params.modifies_scores()
             ? d512::launch_backward<T, true>
             : d512::launch_backward<T, false>)(params, mod_params, launch);
      });
}

}  // namespace

cuda::ForwardKernel d512_forward_kernels() { return {forward_workspace, forward}; }

cuda::BackwardKernel d512_backward_kernels() { return {backward_workspace, backward}; }

}  // namespace fulmen::kernels::sm90

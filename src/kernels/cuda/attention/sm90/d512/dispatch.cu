// Picks the launcher for a dtype, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/sm90/d512/config.h"
#include "kernels/cuda/attention/sm90/d512/launchers.h"

namespace fulmen::kernels::sm90 {
namespace {

std::size_t forward_workspace(const AttentionForwardParams& params, const AttentionVariant& variant,
                              const cuda::Launch&) {
  return cuda::order_bytes(params.problem, variant, wide::kTile.cut());
}

void forward(const AttentionForwardParams& params, const AttentionVariant& variant,
             const cuda::Launch& launch) {
  cuda::with_kernel<kMaxWideHeadDim>(
      params.q.dtype, params.problem.head_dim, [&]<typename T, int>() {
        (variant.changes_scores() ? wide::launch_forward<T, true>
                                  : wide::launch_forward<T, false>)(params, variant, launch);
      });
}

std::size_t backward_workspace(const AttentionBackwardParams& params,
                               const AttentionVariant& variant, const cuda::Launch& launch) {
  return cuda::BackwardWorkspace(params, variant, wide::kCuts, launch.multiprocessors).bytes();
}

void backward(const AttentionBackwardParams& params, const AttentionVariant& variant,
              const cuda::Launch& launch) {
  cuda::with_kernel<kMaxWideHeadDim>(
      params.q.dtype, params.problem.head_dim, [&]<typename T, int>() {
        (variant.changes_scores() ? wide::launch_backward<T, true>
                                  : wide::launch_backward<T, false>)(params, variant, launch);
      });
}

}  // namespace

cuda::ForwardFamily wide_forward_family() { return {forward_workspace, forward}; }

cuda::BackwardFamily wide_backward_family() { return {backward_workspace, backward}; }

}  // namespace fulmen::kernels::sm90

// Picks the kernel for a dtype, a head dim and a score modifier, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/sm90/backward/config.h"
#include "kernels/cuda/attention/sm90/launchers.h"

namespace fulmen::kernels::sm90 {
namespace {

template <typename Params, typename Visit>
void with_build(const Params& params, const ScoreModParams& mod_params, const Visit& visit) {
  cuda::with_build<ScoreClass::kArithmetic, ScoreClass::kLoaded>(params, mod_params, visit);
}

std::size_t attention_forward_workspace(const AttentionForwardParams& params,
                                        const ScoreModParams& mod_params, const cuda::Launch&) {
  // No build has smaller tiles.
  return cuda::order_bytes(params.problem, mod_params, TileShape{2 * kGroupRows, 64}.cut());
}

void attention_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       const cuda::Launch& launch) {
  with_build(params, mod_params, [&]<typename T, int kHeadDim, ScoreClass kClass>() {
    launch_forward<T, kHeadDim, kClass>(params, mod_params, launch);
  });
}

std::size_t attention_backward_workspace(const AttentionBackwardParams& params,
                                         const ScoreModParams& mod_params,
                                         const cuda::Launch& launch) {
  std::size_t bytes = 0;
  with_build(params, mod_params, [&]<typename, int kHeadDim, ScoreClass kClass>() {
    const bool fused_dq = fuses_dq(params, mod_params, kHeadDim);
    const BackwardConfig config =
        fused_dq ? backward_config(kHeadDim, true) : two_pass_config(kHeadDim, kClass);
    bytes =
        cuda::BackwardWorkspace(params, mod_params, config.cuts(), launch.multiprocessors).bytes();
  });
  return bytes;
}

void attention_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const cuda::Launch& launch) {
  with_build(params, mod_params, [&]<typename T, int kHeadDim, ScoreClass kClass>() {
    launch_backward<T, kHeadDim, kClass>(params, mod_params, launch);
  });
}

}  // namespace

cuda::ForwardKernel forward_kernels() { return {attention_forward_workspace, attention_forward}; }

cuda::BackwardKernel backward_kernels() {
  return {attention_backward_workspace, attention_backward};
}

}  // namespace fulmen::kernels::sm90

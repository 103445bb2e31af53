// Picks the kernel for a dtype, a head dim and a variant, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/sm90/backward/config.h"
#include "kernels/cuda/attention/sm90/launchers.h"

namespace fulmen::kernels::sm90 {
namespace {

template <typename Params, typename Visit>
void with_build(const Params& params, const AttentionVariant& variant, const Visit& visit) {
  cuda::with_build<ScoreClass::kArithmetic, ScoreClass::kLoaded>(params, variant, visit);
}

std::size_t attention_forward_workspace(const AttentionForwardParams& params,
                                        const AttentionVariant& variant, const cuda::Launch&) {
  // No build has smaller tiles.
  return cuda::order_bytes(params.problem, variant, TileShape{2 * kGroupRows, 64}.cut());
}

void attention_forward(const AttentionForwardParams& params, const AttentionVariant& variant,
                       const cuda::Launch& launch) {
  with_build(params, variant, [&]<typename T, int kHeadDim, ScoreClass kClass>() {
    launch_forward<T, kHeadDim, kClass>(params, variant, launch);
  });
}

std::size_t attention_backward_workspace(const AttentionBackwardParams& params,
                                         const AttentionVariant& variant,
                                         const cuda::Launch& launch) {
  std::size_t bytes = 0;
  with_build(params, variant, [&]<typename, int kHeadDim, ScoreClass kClass>() {
    const bool together = runs_together(params, variant, kHeadDim);
    const BackwardConfig config =
        together ? backward_config(kHeadDim, true) : apart_config(kHeadDim, kClass);
    bytes = cuda::BackwardWorkspace(params, variant, config.cuts(), launch.multiprocessors).bytes();
  });
  return bytes;
}

void attention_backward(const AttentionBackwardParams& params, const AttentionVariant& variant,
                        const cuda::Launch& launch) {
  with_build(params, variant, [&]<typename T, int kHeadDim, ScoreClass kClass>() {
    launch_backward<T, kHeadDim, kClass>(params, variant, launch);
  });
}

}  // namespace

cuda::ForwardFamily forward_family() { return {attention_forward_workspace, attention_forward}; }

cuda::BackwardFamily backward_family() {
  return {attention_backward_workspace, attention_backward};
}

}  // namespace fulmen::kernels::sm90

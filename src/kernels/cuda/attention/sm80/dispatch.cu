// Picks the kernel for a dtype, a head dim and a variant, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/sm80/config.h"
#include "kernels/cuda/attention/sm80/launchers.h"

namespace fulmen::kernels::sm80 {
namespace {

std::size_t forward_workspace(const AttentionForwardParams& params, const AttentionVariant& variant,
                              const cuda::Launch& launch) {
  std::size_t bytes = 0;
  cuda::with_build(params, variant, [&]<typename, int kHeadDim, cuda::ScoreClass kClass>() {
    const ForwardConfig config =
        forward_config(kHeadDim, has_hook(kClass), takes_long_steps(kHeadDim, launch));
    bytes = cuda::order_bytes(params.problem, variant, config.cut());
  });
  return bytes;
}

void forward(const AttentionForwardParams& params, const AttentionVariant& variant,
             const cuda::Launch& launch) {
  cuda::with_build(params, variant, [&]<typename T, int kHeadDim, cuda::ScoreClass kClass>() {
    launch_forward<T, kHeadDim, kClass>(params, variant, launch);
  });
}

std::size_t backward_workspace(const AttentionBackwardParams& params,
                               const AttentionVariant& variant, const cuda::Launch& launch) {
  std::size_t bytes = 0;
  cuda::with_build(params, variant, [&]<typename, int kHeadDim, cuda::ScoreClass kClass>() {
    const BackwardConfig config = dkv_config(kHeadDim, has_hook(kClass), is_roomy(launch));
    bytes = cuda::BackwardWorkspace(params, variant, backward_cuts(config, params.deterministic),
                                    launch.multiprocessors)
                .bytes();
  });
  return bytes;
}

void backward(const AttentionBackwardParams& params, const AttentionVariant& variant,
              const cuda::Launch& launch) {
  cuda::with_build(params, variant, [&]<typename T, int kHeadDim, cuda::ScoreClass kClass>() {
    launch_backward<T, kHeadDim, kClass>(params, variant, launch);
  });
}

}  // namespace

cuda::ForwardFamily forward_family() { return {forward_workspace, forward}; }

cuda::BackwardFamily backward_family() { return {backward_workspace, backward}; }

}  // namespace fulmen::kernels::sm80

// Picks the kernel for a dtype, a head dim and a score modifier, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/sm80/config.h"
#include "kernels/cuda/attention/sm80/launchers.h"
#include "kernels/cuda/attention/sm80/plan.h"

namespace fulmen::kernels::sm80 {
namespace {

std::size_t forward_workspace(const AttentionForwardParams& params,
                              const ScoreModParams& mod_params, const cuda::Launch& launch) {
  std::size_t bytes = 0;
  cuda::with_build(params, mod_params, [&]<typename, int kHeadDim, cuda::ScoreClass kClass>() {
    const ForwardConfig config =
        forward_config(kHeadDim, has_score_mod(kClass), takes_long_steps(kHeadDim, launch));
    bytes = cuda::order_bytes(params.problem, mod_params, config.cut());
  });
  return bytes;
}

void forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
             const cuda::Launch& launch) {
  cuda::with_build(params, mod_params, [&]<typename T, int kHeadDim, cuda::ScoreClass kClass>() {
    launch_forward<T, kHeadDim, kClass>(params, mod_params, launch);
  });
}

std::size_t backward_workspace(const AttentionBackwardParams& params,
                               const ScoreModParams& mod_params, const cuda::Launch& launch) {
  std::size_t bytes = 0;
  cuda::with_build(params, mod_params, [&]<typename, int kHeadDim, cuda::ScoreClass kClass>() {
    const BackwardConfig config = dkv_config(kHeadDim, has_score_mod(kClass), is_roomy(launch));
    bytes = cuda::BackwardWorkspace(params, mod_params, backward_cuts(config, params.deterministic),
                                    key_workers(params.problem, config, launch))
                .bytes();
  });
  return bytes;
}

void backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
              const cuda::Launch& launch) {
  cuda::with_build(params, mod_params, [&]<typename T, int kHeadDim, cuda::ScoreClass kClass>() {
    // The launcher splits tiles to fill so many multiprocessors.
    cuda::Launch filled = launch;
    filled.multiprocessors = key_workers(
        params.problem, dkv_config(kHeadDim, has_score_mod(kClass), is_roomy(launch)), launch);
    launch_backward<T, kHeadDim, kClass>(params, mod_params, filled);
  });
}

double time_of_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       const cuda::Launch& launch) {
  double time = 0;
  cuda::with_build(params, mod_params, [&]<typename, int kHeadDim, cuda::ScoreClass kClass>() {
    time = forward_time(params.problem, kHeadDim, has_score_mod(kClass), launch);
  });
  return time;
}

double time_of_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const cuda::Launch& launch) {
  double time = 0;
  cuda::with_build(params, mod_params, [&]<typename, int kHeadDim, cuda::ScoreClass kClass>() {
    time = backward_time(params.problem, kHeadDim, has_score_mod(kClass), params.deterministic,
                         launch);
  });
  return time;
}

}  // namespace

cuda::ForwardKernel forward_kernels() { return {forward_workspace, forward, time_of_forward}; }

cuda::BackwardKernel backward_kernels() { return {backward_workspace, backward, time_of_backward}; }

}  // namespace fulmen::kernels::sm80

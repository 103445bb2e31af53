// Picks the small kernel for a dtype and a head dim, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"

#include "kernels/cuda/attention/combine.h"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/small/launchers.h"
#include "kernels/cuda/attention/small/plan.h"

namespace fulmen::kernels::small {
namespace {

template <typename Params, typename Visit>
void with_build(const Params& params, const ScoreModParams& mod_params, const Visit& visit) {
  cuda::with_kernel<FULMEN_HEAD_DIMS>(params.q.dtype,
                                      max(params.problem.head_dim, mod_params.value_dim), visit);
}

std::size_t forward_workspace(const AttentionForwardParams& params,
                              const ScoreModParams& mod_params, const cuda::Launch& launch) {
  std::size_t bytes = 0;
  with_build(params, mod_params, [&]<typename, int kHeadDim>() {
    const ForwardPlan plan = plan_forward(params.problem, mod_params, kHeadDim, launch).plan;
    bytes = cuda::SplitKv(params, mod_params, plan.splits).bytes();
  });
  return bytes;
}

void forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
             const cuda::Launch& launch) {
  with_build(params, mod_params, [&]<typename T, int kHeadDim>() {
    launch_forward<T, kHeadDim>(params, mod_params,
                                plan_forward(params.problem, mod_params, kHeadDim, launch).plan,
                                launch);
  });
}

std::size_t backward_workspace(const AttentionBackwardParams& params,
                               const ScoreModParams& mod_params, const cuda::Launch& launch) {
  std::size_t bytes = 0;
  with_build(params, mod_params, [&]<typename, int kHeadDim>() {
    const BackwardPlan plan = plan_backward(params.problem, mod_params, kHeadDim, launch).plan;
    bytes = cuda::GradientParts(params, mod_params.value_dim, plan.dq_parts(), plan.dkv_parts())
                .bytes();
  });
  return bytes;
}

void backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
              const cuda::Launch& launch) {
  with_build(params, mod_params, [&]<typename T, int kHeadDim>() {
    launch_backward<T, kHeadDim>(params, mod_params,
                                 plan_backward(params.problem, mod_params, kHeadDim, launch).plan,
                                 launch);
  });
}

double time_of_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       const cuda::Launch& launch) {
  double time = 0;
  with_build(params, mod_params, [&]<typename, int kHeadDim>() {
    time = plan_forward(params.problem, mod_params, kHeadDim, launch).time;
  });
  return time;
}

double time_of_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const cuda::Launch& launch) {
  double time = 0;
  with_build(params, mod_params, [&]<typename, int kHeadDim>() {
    time = plan_backward(params.problem, mod_params, kHeadDim, launch).time;
  });
  return time;
}

}  // namespace

cuda::ForwardKernel forward_kernels() { return {forward_workspace, forward, time_of_forward}; }

cuda::BackwardKernel backward_kernels() { return {backward_workspace, backward, time_of_backward}; }

}  // namespace fulmen::kernels::small

// Picks the kernel for a dtype, a head dim and a score modifier, and sizes its workspace.
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/sm90/launchers.h"
#include "kernels/cuda/attention/sm90/plan.h"

namespace fulmen::kernels::sm90 {
namespace {

template <typename Params, typename Visit>
void with_build(const Params& params, const ScoreModParams& mod_params, const Visit& visit) {
  cuda::with_build<ScoreClass::kArithmetic, ScoreClass::kLoaded>(params, mod_params, visit);
}

/// Calls visit<T, D, class>(the cheapest plan) for the forward kernel's build.
template <typename Visit>
void with_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                  const cuda::Launch& launch, const Visit& visit) {
  const bool biased = takes_biased_build(params, mod_params);
  ScoreModParams rest = mod_params;
  if (biased) rest.bias = {};
  with_build(params, rest, [&]<typename T, int kHeadDim, ScoreClass kClass>() {
    visit.template operator()<T, kHeadDim, kClass>(
        plan_forward(params.problem, kHeadDim, kClass, launch.multiprocessors, biased));
  });
}

std::size_t attention_forward_workspace(const AttentionForwardParams& params,
                                        const ScoreModParams& mod_params,
                                        const cuda::Launch& launch) {
  std::size_t bytes = 0;
  with_forward(params, mod_params, launch, [&]<typename, int, ScoreClass>(const auto& cheapest) {
    bytes = cuda::SplitKv(params, mod_params, cheapest.plan.splits).bytes();
  });
  // No build has smaller tiles.
  return bytes + cuda::order_bytes(params.problem, mod_params, TileShape{2 * kGroupRows, 64}.cut());
}

void attention_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       const cuda::Launch& launch) {
  with_forward(params, mod_params, launch,
               [&]<typename T, int kHeadDim, ScoreClass kClass>(const auto& cheapest) {
                 launch_forward<T, kHeadDim, kClass>(params, mod_params, cheapest.plan, launch);
               });
}

std::size_t attention_backward_workspace(const AttentionBackwardParams& params,
                                         const ScoreModParams& mod_params,
                                         const cuda::Launch& launch) {
  std::size_t bytes = 0;
  with_build(params, mod_params, [&]<typename, int kHeadDim, ScoreClass kClass>() {
    const BackwardPlan plan =
        plan_backward(params, mod_params, kHeadDim, kClass, launch.multiprocessors).plan;
    const BackwardConfig config = backward_config(kHeadDim, kClass, plan.dq);
    bytes = cuda::BackwardWorkspace(params, mod_params, config.cuts(plan.dq_splits),
                                    launch.multiprocessors)
                .bytes();
  });
  return bytes;
}

void attention_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const cuda::Launch& launch) {
  with_build(params, mod_params, [&]<typename T, int kHeadDim, ScoreClass kClass>() {
    launch_backward<T, kHeadDim, kClass>(
        params, mod_params,
        plan_backward(params, mod_params, kHeadDim, kClass, launch.multiprocessors).plan, launch);
  });
}

double time_of_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       const cuda::Launch& launch) {
  double time = 0;
  with_forward(params, mod_params, launch,
               [&]<typename, int, ScoreClass>(const auto& cheapest) { time = cheapest.time; });
  return time;
}

double time_of_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const cuda::Launch& launch) {
  double time = 0;
  with_build(params, mod_params, [&]<typename, int kHeadDim, ScoreClass kClass>() {
    time = plan_backward(params, mod_params, kHeadDim, kClass, launch.multiprocessors).time;
  });
  return time;
}

}  // namespace

cuda::ForwardKernel forward_kernels() {
  return {attention_forward_workspace, attention_forward, time_of_forward};
}

cuda::BackwardKernel backward_kernels() {
  return {attention_backward_workspace, attention_backward, time_of_backward};
}

}  // namespace fulmen::kernels::sm90

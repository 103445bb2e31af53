#include "kernels/cuda/attention/kernels.h"

#include "kernels/cuda/attention/sm90/fp8/config.h"
#include "kernels/cuda/attention/sm90/fp8/value_panels.h"
#include "kernels/cuda/attention/varlen_plan.h"

namespace fulmen::kernels::sm90 {
namespace {

/// The transposed values, and then the plan.
std::size_t workspace(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                      const cuda::Launch& /*launch*/) {
  const AttentionProblem& problem = params.problem;
  return fp8::ValuePanels(problem, fp8::built_head_dim(problem, mod_params)).bytes() +
         cuda::plan_bytes(problem, {cuda::Cut::Along::kQueries, kGroupRows});
}

void run(const AttentionForwardParams& params, const ScoreModParams& mod_params,
         const cuda::Launch& launch) {
  switch (fp8::built_head_dim(params.problem, mod_params)) {
    case 64:
      return fp8::launch_forward<64>(params, mod_params, launch);
    case 128:
      return fp8::launch_forward<128>(params, mod_params, launch);
    default:
      return fp8::launch_forward<256>(params, mod_params, launch);
  }
}

}  // namespace

cuda::ForwardKernel fp8_forward_kernels() { return {workspace, run}; }

bool takes_fp8(const AttentionProblem& problem, const ScoreModParams& mod_params) {
  return !mod_params.reshapes_probs() && max(problem.head_dim, mod_params.value_dim) <= kMaxHeadDim;
}

}  // namespace fulmen::kernels::sm90

#include "kernels/cuda/attention/kernels.h"

#include "kernels/cuda/attention/sm90/fp8/config.h"
#include "kernels/cuda/attention/sm90/fp8/value_panels.h"
#include "kernels/cuda/attention/varlen_plan.h"

namespace fulmen::kernels::sm90 {
namespace {

/// The transposed values, and then the plan.
std::size_t workspace(const AttentionForwardParams& params, const AttentionVariant& variant,
                      const cuda::Launch& /*launch*/) {
  const AttentionProblem& problem = params.problem;
  return fp8::ValuePanels(problem, fp8::built_head_dim(problem, variant)).bytes() +
         cuda::plan_bytes(problem, {cuda::Cut::Along::kQueries, kGroupRows});
}

void run(const AttentionForwardParams& params, const AttentionVariant& variant,
         const cuda::Launch& launch) {
  switch (fp8::built_head_dim(params.problem, variant)) {
    case 64:
      return fp8::launch_forward<64>(params, variant, launch);
    case 128:
      return fp8::launch_forward<128>(params, variant, launch);
    default:
      return fp8::launch_forward<256>(params, variant, launch);
  }
}

}  // namespace

cuda::ForwardFamily fp8_forward_family() { return {workspace, run}; }

bool takes_fp8(const AttentionProblem& problem, const AttentionVariant& variant) {
  return !variant.reshapes_weights() && greater(problem.head_dim, variant.value_dim) <= kMaxHeadDim;
}

}  // namespace fulmen::kernels::sm90

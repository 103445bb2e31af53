#include "kernels/cuda/linear_attention/launchers.h"
#include "kernels/cuda/linear_attention/linear_attention.h"

namespace fulmen::kernels::cuda {

std::size_t delta_rule_workspace(const DeltaForwardParams&, const Launch&) { return 0; }

std::size_t delta_rule_workspace(const DeltaBackwardParams& params, const Launch& launch) {
  return recurrent_backward_workspace(params.problem, launch);
}

void delta_rule_forward(const DeltaForwardParams& params, const Launch& launch) {
  recurrent_forward(params, kMaxExtent, launch);
}

void delta_rule_backward(const DeltaBackwardParams& params, const Launch& launch) {
  recurrent_backward(params, launch);
  clear_spare_gradients(params, launch);
}

}  // namespace fulmen::kernels::cuda

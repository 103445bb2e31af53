#include "kernels/cuda/attention/backward_workspace.h"

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/attention/backward_preprocess.h"

namespace fulmen::kernels::cuda {

void BackwardWorkspace::prepare(const Launch& launch) const {
  prepare_queries(params_, value_dim_, statistics(), dq_sums(), sum_columns_, launch);
}

void BackwardWorkspace::add_parts(const Launch& launch) const {
  const int splits = key_cut_.splits;
  if (splits == 1) return;
  add_splits(floats(dk_parts_), splits, params_.dk, key_shape(params_.problem), launch);
  add_splits(floats(dv_parts_), splits, params_.dv, key_shape(params_.problem, value_dim_), launch);
}

}  // namespace fulmen::kernels::cuda

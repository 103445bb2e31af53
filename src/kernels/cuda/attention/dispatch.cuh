// From a dtype and a head dim to the kernel that was built for them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "fulmen/dtype.h"
#include "fulmen_head_dims.h"
#include "kernels/cuda/attention/score_mod/score_class.h"
#include "runtime/cuda/kernel_subset.h"

namespace fulmen::kernels::cuda {

/// Calls visit<T, D>() with the smallest built head dim D that is enough.
template <int... kHeadDims, typename Visit>
void with_kernel(DType dtype, int head_dim, const Visit& visit) {
  const auto with_pair = [&]<typename T, DType kDType, int kHeadDim>() {
    if constexpr (is_built(kDType, kHeadDim)) {
      visit.template operator()<T, kHeadDim>();
    } else {
      refuse_left_out(kDType, kHeadDim);
    }
    return true;
  };
  const auto with_type = [&]<typename T, DType kDType>() {
    (void)((head_dim <= kHeadDims && with_pair.template operator()<T, kDType, kHeadDims>()) || ...);
  };
  if (dtype == DType::kFloat16) {
    with_type.template operator()<__half, DType::kFloat16>();
  } else {
    with_type.template operator()<__nv_bfloat16, DType::kBFloat16>();
  }
}

/// Calls visit<T, D, class>() for the build of a dense kernel that a call needs. A backend has the
/// plain class, that for all options, and perhaps kLesser ones. The narrower of k and v is padded
/// with zeros as it is loaded.
template <ScoreClass... kNarrower, typename Params, typename Visit>
void with_build(const Params& params, const ScoreModParams& mod_params, const Visit& visit) {
  const auto with_class = [&]<ScoreClass kClass, int... kHeadDims>() {
    with_kernel<kHeadDims...>(
        params.q.dtype, max(params.problem.head_dim, mod_params.value_dim),
        [&]<typename T, int kHeadDim>() { visit.template operator()<T, kHeadDim, kClass>(); });
    return true;
  };
  const ScoreClass needed = score_class(mod_params);
  if (needed == ScoreClass::kPlain) {
    with_class.template operator()<ScoreClass::kPlain, FULMEN_HEAD_DIMS>();
  } else if constexpr (sizeof...(kNarrower) == 0) {
    with_class.template operator()<ScoreClass::kAll, FULMEN_SCORE_MOD_HEAD_DIMS>();
  } else if (!((needed == kNarrower &&
                with_class.template operator()<kNarrower, FULMEN_SCORE_MOD_HEAD_DIMS>()) ||
               ...)) {
    with_class.template operator()<ScoreClass::kAll, FULMEN_ALL_MODS_HEAD_DIMS>();
  }
}

}  // namespace fulmen::kernels::cuda

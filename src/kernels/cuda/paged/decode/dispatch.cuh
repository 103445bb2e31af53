// Picks the build of the decode kernel or the short kernel.
#pragma once

#include "kernels/cuda/paged/decode/kernel.cuh"
#include "kernels/cuda/paged/decode/short_kernel.cuh"

namespace fulmen::kernels::cuda {

template <typename T>
void launch_decode_kernels_as(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                              const PagedPlan& plan, ShortSplit cut, const Launch& launch) {
  const DecodeConfig config = decode_config(params);
  const PagedCall call(params, mod_params, plan, PagedWorkspace(plan, config.head_dim));
  const auto try_build = [&]<int kHeadDim, bool kFp8>() {
    if constexpr (DecodeConfig{kHeadDim, kFp8}.exists()) {
      if (config.head_dim != kHeadDim || config.fp8 != kFp8) return;
      if (cut.parts > 0) return launch_short<T, kHeadDim, kFp8>(call, cut, launch);
      if constexpr (!DecodeConfig{kHeadDim, kFp8}.is_wide())
        launch_decode<T, kHeadDim, kFp8>(call, launch);
    }
  };
  [&]<int... kHeadDims>() {
    (try_build.template operator()<kHeadDims, false>(), ...);
    (try_build.template operator()<kHeadDims, true>(), ...);
  }
  .template operator()<64, 128, 256>();
}

}  // namespace fulmen::kernels::cuda

// What the sm80 backend refuses before it launches anything. docs/gpus.md has the table.
#pragma once

#include "fulmen/dtype.h"
#include "kernels/cuda/device/sm80/limits.h"
#include "kernels/params/attention.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// `dim` is the larger of the head dims of k and v.
inline void check_attention_on_sm80(const Checks& check, DType dtype, int dim,
                                    const kernels::cuda::Launch& launch) {
  using kernels::sm80::refuse_without_hopper;
  if (dtype == DType::kFloat8E4M3) refuse_without_hopper(check.operation(), "an FP8 q");
  if (dtype != DType::kFloat16) {
    kernels::sm80::require_architecture(launch, 80, check.operation(), name_of(dtype));
  }
  if (dtype != DType::kFloat32 && dim > kernels::kMaxHeadDim) {
    refuse_without_hopper(check.operation(), "a head dim above 256 in 16 bits");
  }
}

}  // namespace fulmen::ops

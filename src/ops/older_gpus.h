// What the sm80 backend refuses before it launches anything, and what it computes in float32.
// docs/gpus.md has the table.
#pragma once

#include <atomic>

#include "core/text.h"
#include "core/warning.h"
#include "fulmen/dtype.h"
#include "kernels/cuda/device/sm80/limits.h"
#include "kernels/params/attention.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// The dtype of the kernels that take a q of `dtype`. `dim` is the larger of the head dims of k and
/// v. Only the fp32 kernels cut a wide head into slices.
inline DType attention_dtype_on_sm80(const Checks& check, DType dtype, int dim,
                                     const kernels::cuda::Launch& launch) {
  using kernels::sm80::require_architecture;
  if (dtype == DType::kFloat8E4M3)
    kernels::sm80::refuse_without_hopper(check.operation(), "an FP8 q");
  if (dtype != DType::kFloat16) require_architecture(launch, 80, check.operation(), name_of(dtype));
  if (dtype == DType::kFloat32 || dim <= kernels::kMaxHeadDim) return dtype;

  require_architecture(launch, 80, check.operation(), "a head dim above 256");
  static std::atomic<bool> warned{false};
  if (!warned.exchange(true)) {
    warn(concat(check.operation(),
                ": a head dim above 256 is computed in float32, and runs at its speed, except on "
                "Hopper. This warning is given once."));
  }
  return DType::kFloat32;
}

}  // namespace fulmen::ops

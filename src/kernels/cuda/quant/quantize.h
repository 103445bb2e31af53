// Rounds weights and activations on any GPU, with a kernel for each kind of element.
#pragma once

#include "kernels/params/gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void quantize_8bit(const QuantizeParams& params, const Launch& launch);
void quantize_fp4(const QuantizeParams& params, const Launch& launch);

inline void quantize(const QuantizeParams& params, const Launch& launch) {
  switch (params.format.element) {
    case WeightElement::kPlain:
      return quantize_8bit(params, launch);
    case WeightElement::kE2m1:
      return quantize_fp4(params, launch);
  }
}

}  // namespace fulmen::kernels::cuda

// Rounds weights and activations on any GPU, with a kernel for each kind of element.
#pragma once

#include "kernels/params/gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void quantize_8bit(const QuantizeParams& params, const Launch& launch);
void quantize_fp4(const QuantizeParams& params, const Launch& launch);
void quantize_integers(const QuantizeParams& params, const Launch& launch);

/// Writes a GEMM's weight, times its block scales, to `to`: a dense [n, k] of a's dtype, which has
/// 16 bits. The GEMV kernel's tensor cores can read that weight.
void dequantize(const GemmParams& params, void* to, const Launch& launch);

inline void quantize(const QuantizeParams& params, const Launch& launch) {
  switch (params.format.element) {
    case WeightElement::kPlain:
      return quantize_8bit(params, launch);
    case WeightElement::kE2m1:
      return quantize_fp4(params, launch);
    case WeightElement::kInteger:
      return quantize_integers(params, launch);
  }
}

}  // namespace fulmen::kernels::cuda

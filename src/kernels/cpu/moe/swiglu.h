// SwiGLU and its backward pass on the CPU.
#pragma once

#include "kernels/params/swiglu.h"

namespace fulmen::kernels::cpu {

void swiglu(const SwigluParams& params, int threads);

}  // namespace fulmen::kernels::cpu

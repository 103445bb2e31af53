// SwiGLU and its backward pass, on any GPU.
#pragma once

#include "kernels/params/swiglu.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void swiglu(const SwigluParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

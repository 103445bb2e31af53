// LoRA's two kernels. Free of CUDA's headers.
#pragma once

#include "kernels/params/lora.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// It reads the tiles, the terms and the weights while earlier kernels may still be running.
void lora(const LoraParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

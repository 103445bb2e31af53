// The CPU twin of LoRA's kernels.
#pragma once

#include "kernels/params/lora.h"

namespace fulmen::kernels::cpu {

void lora(const LoraParams& params, int threads);

}  // namespace fulmen::kernels::cpu

// bf16 products with Intel's tile instructions. Defined only on x86-64.
#pragma once

#include "kernels/cpu/simd/isa.h"

namespace fulmen::kernels::cpu {

/// Whether the CPU has AMX for bf16, and the operating system lets this process use it.
bool enable_amx();

/// An Isa::multiply_bf16_pairs.
void multiply_with_amx(const Product& product);

}  // namespace fulmen::kernels::cpu

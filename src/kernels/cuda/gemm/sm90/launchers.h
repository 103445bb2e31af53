// The GEMM kernels' launchers. CMake compiles each for each type of a as a unit of its
// own.
#pragma once

#include "kernels/params/weight_gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

/// Both operands are of type T, where float stands for TF32. Only 16-bit ones may have groups.
template <typename T>
void launch_large_m(const WeightGemmParams& params, const cuda::Launch& launch);

/// The same with no groups; or T has 16 bits and b fewer. The elements of a are contiguous.
template <typename T>
void launch_small_m(const WeightGemmParams& params, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

// The matrix-product kernels' launchers. CMake compiles each for each type of a as a unit of its
// own.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/gemm.h"

namespace fulmen::kernels::sm90 {

/// Both factors are of type T, where float stands for TF32.
template <typename T>
void launch_tiled(const GemmParams& params, const cuda::Launch& launch);

/// The same, or b has 8 bits and T 16. The terms of a are contiguous.
template <typename T>
void launch_streamed(const GemmParams& params, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

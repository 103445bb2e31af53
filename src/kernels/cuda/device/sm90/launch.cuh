// Launches a Hopper kernel.
#pragma once

#include "kernels/cuda/device/launch.cuh"

namespace fulmen::kernels::sm90 {

using cuda::dynamic_shared;
using cuda::Grid;
using cuda::launch_kernel;

inline constexpr int kSharedMemoryLimit = 227 * 1024;

}  // namespace fulmen::kernels::sm90

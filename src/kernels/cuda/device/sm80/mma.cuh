// The names from device/mma.cuh that this backend is written in.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/mma.cuh"

namespace fulmen::kernels::sm80 {

using cuda::Accumulator;
using cuda::dynamic_shared;
using cuda::Fragment;
using cuda::has_products;
using cuda::load_matrices;
using cuda::mma;
using cuda::Operand;
using cuda::SumOf;

}  // namespace fulmen::kernels::sm80

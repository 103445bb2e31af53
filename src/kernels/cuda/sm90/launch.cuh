// Launches a Hopper kernel.
#pragma once

#include "kernels/cuda/common/launch.cuh"

namespace fulmen::kernels::sm90 {

using cuda::Grid;
using cuda::launch_kernel;

inline constexpr int kSharedMemoryLimit = 227 * 1024;

/// The kernel's whole shared memory. With no static shared memory before it, it starts on the
/// 1024-byte boundary that swizzled tiles need.
template <typename Shared>
__device__ __forceinline__ Shared& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

}  // namespace fulmen::kernels::sm90

// Launches a Hopper kernel.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "kernels/cuda/launch.h"

namespace fulmen::kernels::sm90 {

inline constexpr int kSharedMemoryLimit = 227 * 1024;

/// The kernel's whole shared memory. With no static shared memory before it, it starts on the
/// 1024-byte boundary that swizzled tiles need.
template <typename Shared>
__device__ __forceinline__ Shared& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

struct Grid {
  int blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
};

/// The kernel may start while the one before it on the stream is still running, which hides the
/// launch and its set-up. It must call cudaGridDependencySynchronize before it touches global
/// memory. It has no static shared memory.
template <auto kKernel, typename Arguments>
void launch_kernel(const Arguments& arguments, Grid grid, const cuda::Launch& launch,
                   const char* what) {
  static std::atomic<std::uint64_t> prepared_devices{0};
  const std::uint64_t device = launch.device < 64 ? std::uint64_t{1} << launch.device : 0;
  if ((prepared_devices.load(std::memory_order_acquire) & device) == 0) {
    cuda::check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     kSharedMemoryLimit),
                what);
    prepared_devices.fetch_or(device, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks),
                                  dim3(grid.threads),
                                  static_cast<std::size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(launch.stream),
                                  attributes,
                                  grid.cluster > 1 ? 2U : 1U};
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  cuda::check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kKernel), pointers), what);
}

}  // namespace fulmen::kernels::sm90

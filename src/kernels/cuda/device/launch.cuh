// Launches a kernel that overlaps the one before it on the stream.
#pragma once

#include <cuda_runtime.h>

#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Waits until the kernel before has ended, and its writes can be seen.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// The next kernel may start once every block has called this, or ended.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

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

/// The kernel may start while the one before it is still running, which hides the launch and its
/// set-up. It must call pdl_wait before it touches memory that other kernels use.
template <auto kKernel, typename Arguments>
void launch_kernel(const Arguments& arguments, Grid grid, const Launch& launch, const char* what) {
  const auto* kernel = reinterpret_cast<const void*>(kKernel);
  static KernelState state;
  const bool overlaps = prepare_kernel(kernel, state, launch, what);

  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = overlaps ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks),
                                  dim3(grid.threads),
                                  static_cast<std::size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(launch.stream),
                                  attributes,
                                  grid.cluster > 1 ? 2U : 1U};
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  check(cudaLaunchKernelExC(&config, kernel, pointers), what);
}

}  // namespace fulmen::kernels::cuda

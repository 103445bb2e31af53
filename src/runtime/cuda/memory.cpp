#include "runtime/cuda/memory.h"

#include <cuda_runtime_api.h>

#include <cstring>

namespace fulmen::kernels::cuda {
namespace {

bool was_allocated(cudaError_t status) {
  if (status != cudaErrorMemoryAllocation) {
    check(status, "allocating memory");
    return true;
  }
  ignore(status);
  return false;
}

}  // namespace

void* allocate_on_device(std::size_t bytes) {
  void* memory = nullptr;
  if (!was_allocated(cudaMalloc(&memory, bytes))) return nullptr;
  check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread), "clearing memory");
  check(cudaStreamSynchronize(cudaStreamPerThread), "clearing memory");
  return memory;
}

void* allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  if (!was_allocated(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault))) return nullptr;
  return std::memset(memory, 0, bytes);
}

void free_on_device(void* memory) noexcept { ignore(cudaFree(memory)); }

void free_pinned(void* memory) noexcept { ignore(cudaFreeHost(memory)); }

MemoryInfo memory_info() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the GPU's memory");
  int device = 0;
  int unified = 0;
  check(cudaGetDevice(&device), "asking for the GPU's memory");
  check(cudaDeviceGetAttribute(&unified, cudaDevAttrIntegrated, device),
        "asking for the GPU's memory");
  return {static_cast<std::int64_t>(free), static_cast<std::int64_t>(total), unified != 0};
}

void transfer(PitchedRows from, PitchedRows to, std::size_t rows, std::size_t row_bytes,
              const Launch& launch) {
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  const bool dense = rows == 1 || (from.pitch == row_bytes && to.pitch == row_bytes);
  check(dense ? cudaMemcpyAsync(to.data, from.data, rows * row_bytes, cudaMemcpyDefault, stream)
              : cudaMemcpy2DAsync(to.data, to.pitch, from.data, from.pitch, row_bytes, rows,
                                  cudaMemcpyDefault, stream),
        "copying between the host and the GPU");
}

}  // namespace fulmen::kernels::cuda

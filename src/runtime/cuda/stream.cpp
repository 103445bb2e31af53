#include "runtime/cuda/stream.h"

#include <cuda_runtime_api.h>

#include "core/text.h"

namespace fulmen::kernels::cuda {
namespace {

cudaStream_t stream_of(const Launch& launch) { return static_cast<cudaStream_t>(launch.stream); }

}  // namespace

void* allocate(std::size_t bytes, const Launch& launch) {
  void* memory = nullptr;
  const cudaError_t status = cudaMallocAsync(&memory, bytes, stream_of(launch));
  if (status != cudaSuccess) check(status, concat("allocating ", bytes, " bytes").c_str());
  return memory;
}

void release(void* memory, const Launch& launch) noexcept {
  ignore(cudaFreeAsync(memory, stream_of(launch)));
}

bool is_capturing(const Launch& launch) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream_of(launch), &status), "asking whether a graph is captured");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(void* host, const void* device, std::size_t bytes, const Launch& launch) {
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream_of(launch)),
        "copying to the host");
  check(cudaStreamSynchronize(stream_of(launch)), "waiting for the stream");
}

}  // namespace fulmen::kernels::cuda

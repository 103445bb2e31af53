#include "kernels/cuda/launch.h"

#include <cuda_runtime_api.h>

#include "core/text.h"
#include "fulmen/error.h"

namespace fulmen::kernels::cuda {

void check(int status, const char* what) {
  if (status == cudaSuccess) return;
  ignore(status);
  const auto error = static_cast<cudaError_t>(status);
  throw Error(Error::Kind::kDevice,
              concat(what, ": ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")"));
}

void ignore(int status) noexcept {
  // The runtime remembers the error too, and would blame the next caller who asks for it.
  if (status != cudaSuccess) cudaGetLastError();
}

bool prepare_kernel(const void* kernel, const Launch& launch, const char* what) {
  cudaFuncAttributes attributes{};
  int limit = 0;
  check(cudaFuncGetAttributes(&attributes, kernel), what);
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, launch.device),
        what);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)),
        what);
  // Code for an older GPU has no instruction that waits for the kernel before, whatever runs it.
  return attributes.ptxVersion >= 90;
}

}  // namespace fulmen::kernels::cuda

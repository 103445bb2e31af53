#include "kernels/cuda/launch.h"

#include <cuda_runtime_api.h>

#include "core/text.h"
#include "fulmen/error.h"

namespace fulmen::kernels::cuda {

void check(int status, const char* what) {
  if (status == cudaSuccess) return;
  // The runtime remembers the error too, and would blame the next caller who asks for it.
  cudaGetLastError();
  const auto error = static_cast<cudaError_t>(status);
  throw Error(Error::Kind::kDevice,
              concat(what, ": ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")"));
}

}  // namespace fulmen::kernels::cuda

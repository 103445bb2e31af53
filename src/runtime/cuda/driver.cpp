#include "runtime/cuda/driver.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include "core/text.h"
#include "fulmen/error.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void* driver_symbol(const char* name) {
  constexpr unsigned kSignatureVersion = 12000;
  void* symbol = nullptr;
  cudaDriverEntryPointQueryResult found{};
  check(
      cudaGetDriverEntryPointByVersion(name, &symbol, kSignatureVersion, cudaEnableDefault, &found),
      name);
  if (found != cudaDriverEntryPointSuccess) {
    throw Error(Error::Kind::kDevice, concat("the NVIDIA driver has no ", name));
  }
  return symbol;
}

void check_driver(int result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver_function<PFN_cuGetErrorString_v6000>("cuGetErrorString")(static_cast<CUresult>(result),
                                                                  &reason);
  throw Error(Error::Kind::kDevice, concat(what, ": ", reason != nullptr ? reason : "unknown error",
                                           " (driver error ", result, ")"));
}

}  // namespace fulmen::kernels::cuda

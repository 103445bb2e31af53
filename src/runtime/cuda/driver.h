// Reaches the driver without linking it, so that the library loads where there is none.
#pragma once

namespace fulmen::kernels::cuda {

/// The driver's function `name`, with the signature it had in CUDA 12.0. Throws if there is none.
void* driver_symbol(const char* name);

template <typename Function>
Function driver_function(const char* name) {
  return reinterpret_cast<Function>(driver_symbol(name));
}

/// Throws a device Error that names `what` unless `result`, a CUresult, is CUDA_SUCCESS.
void check_driver(int result, const char* what);

}  // namespace fulmen::kernels::cuda

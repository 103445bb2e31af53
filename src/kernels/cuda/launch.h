// What every GPU launch needs. Free of CUDA's headers, so that plain C++ can include it.
#pragma once

namespace fulmen::kernels::cuda {

/// The device is already current.
struct Launch {
  void* stream = nullptr;  ///< A cudaStream_t.
  int device = 0;
  int multiprocessors = 0;
};

/// Throws a device Error that names `what` unless `status`, a cudaError_t, is cudaSuccess.
void check(int status, const char* what);

}  // namespace fulmen::kernels::cuda

// What every GPU launch needs. Free of CUDA's headers, so that plain C++ can include it.
#pragma once

#include <cstdint>

namespace fulmen::kernels::cuda {

/// The device is already current.
struct Launch {
  void* stream = nullptr;  ///< A cudaStream_t.
  int device = 0;
  int multiprocessors = 0;
  int architecture = 0;  ///< Whose instructions the kernels may use, such as 86.
  int shared_bytes = 0;  ///< The most shared memory that a block may have.
};

/// Throws a device Error that names `what` unless `status`, a cudaError_t, is cudaSuccess.
void check(int status, const char* what);

/// For a call whose failure can't be reported, or needn't be. A fault shows again in the next call.
void ignore(int status) noexcept;

/// What prepare_kernel remembers of one kernel. Its bits are no std::atomic, because that header
/// costs each unit of kernels a second to compile.
struct KernelState {
  std::uint64_t early_devices = 0;  ///< Where it is prepared, and may start early.
};

/// Lets a kernel have all of the device's shared memory, and says whether it may start early.
bool prepare_kernel(const void* kernel, KernelState& state, const Launch& launch, const char* what);

}  // namespace fulmen::kernels::cuda

#include "runtime/cuda/launch.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <set>
#include <utility>

#include "core/text.h"
#include "fulmen/error.h"
#include "runtime/cuda/machine.h"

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

bool prepare_kernel(const void* kernel, KernelState& state, const Launch& launch,
                    const char* what) {
  const std::atomic_ref early_devices(state.early_devices);
  const std::uint64_t device = launch.device < 64 ? std::uint64_t{1} << launch.device : 0;
  if ((early_devices.load(std::memory_order_acquire) & device) != 0) return true;
  thread_local std::set<std::pair<const void*, int>> never_early;
  if (never_early.contains({kernel, launch.device})) return false;

  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), what);
  const int limit = machine().gpus[launch.device].shared_bytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)),
        what);
  // Code for an older GPU has no instruction that waits for the kernel before, whatever runs it.
  if (attributes.ptxVersion >= 90) {
    early_devices.fetch_or(device, std::memory_order_release);
    return true;
  }
  never_early.emplace(kernel, launch.device);
  return false;
}

}  // namespace fulmen::kernels::cuda

// What an operation holds while it queues work on a GPU.
#pragma once

#include <cstddef>

#include "fulmen/tensor.h"
#include "ops/checks.h"
#include "runtime/cuda/current_device.h"
#include "runtime/cuda/launch.h"

namespace fulmen::ops {

inline constexpr std::size_t kWorkspaceAlignment = 256;

/// Keeps the tensors' device current and owns the workspace. A backend must have been found for the
/// device.
class GpuCall {
 public:
  GpuCall(const Checks& check, const Context& context);
  ~GpuCall();
  GpuCall(const GpuCall&) = delete;
  GpuCall& operator=(const GpuCall&) = delete;

  [[nodiscard]] const kernels::cuda::Launch& launch() const { return launch_; }

  /// Scratch memory for the work queued while this object lives; null for 0 bytes. Call it once.
  std::byte* workspace(std::size_t bytes);

 private:
  const Checks& check_;
  const Context& context_;
  kernels::cuda::CurrentDevice current_device_;
  kernels::cuda::Launch launch_;
  void* allocated_ = nullptr;
};

}  // namespace fulmen::ops

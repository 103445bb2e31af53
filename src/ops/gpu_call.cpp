#include "ops/gpu_call.h"

#ifdef FULMEN_HAS_CUDA

#include <cstdint>

#include "runtime/cuda/machine.h"
#include "runtime/cuda/stream.h"

namespace fulmen::ops {

namespace cuda = kernels::cuda;

namespace {

cuda::Launch launch_on(int device, void* stream) {
  const cuda::Gpu& gpu = cuda::machine().gpus[device];
  return {stream, device, gpu.multiprocessors, gpu.code, gpu.shared_bytes};
}

}  // namespace

GpuCall::GpuCall(const Checks& check, const Context& context)
    : check_(check),
      context_(context),
      current_device_(check.device().index),
      launch_(launch_on(check.device().index, context.stream)) {}

GpuCall::~GpuCall() {
  if (allocated_ != nullptr) cuda::release(allocated_, launch_);
}

std::byte* GpuCall::workspace(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (!context_.workspace) {
    allocated_ = cuda::allocate(bytes, launch_);
    return static_cast<std::byte*>(allocated_);
  }
  void* lent = context_.workspace(bytes);
  if (lent == nullptr || reinterpret_cast<std::uintptr_t>(lent) % kWorkspaceAlignment != 0) {
    check_.bad_value("context.workspace returned ", lent == nullptr ? "null" : "unaligned memory",
                     "; expected ", bytes, " bytes aligned to ", kWorkspaceAlignment);
  }
  return static_cast<std::byte*>(lent);
}

}  // namespace fulmen::ops

#endif

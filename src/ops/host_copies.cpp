#include "ops/host_copies.h"

#include "ops/environment.h"
#include "ops/gpu_call.h"
#include "runtime/build.h"
#include "runtime/cuda/stream.h"

namespace fulmen::ops {

HostCopies::HostCopies(const Checks& check, const Context& context)
    : check_(check), context_(context), can_read_(check.device().type == Device::Type::kCpu) {
  if constexpr (runtime::kBuild.cuda) {
    if (can_read_ || !checks_gpu_values()) return;
    can_read_ = !kernels::cuda::is_capturing(GpuCall(check, context).launch());
  }
}

const void* HostCopies::copy(const void* data, std::initializer_list<Axis> axes) {
  if (data == nullptr || check_.device().type == Device::Type::kCpu) return data;
  // All the memory between the first value and the last, whichever way the strides run.
  constexpr std::int64_t kSize = sizeof(Word);
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (const Axis axis : axes) {
    if (axis.size == 0) return data;
    (axis.stride < 0 ? lowest : highest) += (axis.size - 1) * axis.stride * kSize;
  }
  std::vector<std::byte>& span = copies_.emplace_back(highest - lowest + kSize);
  if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::copy_to_host(span.data(), static_cast<const std::byte*>(data) + lowest,
                                span.size(), GpuCall(check_, context_).launch());
  }
  return span.data() - lowest;
}

}  // namespace fulmen::ops

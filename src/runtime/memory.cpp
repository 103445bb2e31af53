#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/text.h"
#include "fulmen/error.h"
#include "runtime/build.h"
#include "runtime/cuda/current_device.h"
#include "runtime/cuda/memory.h"
#include "runtime/host.h"

namespace fulmen::runtime {
namespace {

namespace cuda = kernels::cuda;

void* map_zeros(std::size_t bytes, Tensor::Use use) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, bytes, use == Tensor::Use::kWholly ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return data;
}

cuda::MemoryInfo gpu_memory_info(Device device) {
  if constexpr (kBuild.cuda) {
    if (device != Device::cpu()) {
      const cuda::CurrentDevice current(device.index);
      return cuda::memory_info();
    }
  }
  return {};
}

}  // namespace

Tensor::Tensor(DType dtype, std::initializer_list<std::int64_t> shape, Device device, Use use)
    : view_(TensorView::contiguous(nullptr, dtype, shape, device)) {
  allocate(device, false, use);
}

Tensor Tensor::staging_for(Device device, DType dtype, std::initializer_list<std::int64_t> shape) {
  Tensor tensor;
  tensor.view_ = TensorView::contiguous(nullptr, dtype, shape);
  tensor.allocate(device, true, Use::kPartly);
  return tensor;
}

void Tensor::allocate(Device owner, bool is_pinned, Use use) {
  const Extents shape = Extents(view_.shape).first(view_.rank);
  if (std::ranges::count(shape, 0) > 0) return;
  std::size_t bytes = size_of(view_.dtype);
  if (__builtin_mul_overflow(bytes, view_.shape[0] * view_.strides[0], &bytes)) {
    view_.data = nullptr;
  } else if (owner == Device::cpu()) {
    view_.data = map_zeros(bytes, use);
  } else if constexpr (kBuild.cuda) {
    const cuda::CurrentDevice current(owner.index);
    view_.data = is_pinned ? cuda::allocate_pinned(bytes) : cuda::allocate_on_device(bytes);
  }
  if (view_.data == nullptr) {
    throw Error(Error::Kind::kDevice, concat("allocate: ", view_.device, " has no memory for ",
                                             shape, " in ", view_.dtype));
  }
  memory_ = {view_.data, Release{owner, is_pinned, bytes}};
}

void Tensor::Release::operator()(void* data) const noexcept {
  if (owner == Device::cpu()) {
    munmap(data, bytes);
  } else if constexpr (kBuild.cuda) {
    cuda::clean_up_on(owner.index,
                      [&] { is_pinned ? cuda::free_pinned(data) : cuda::free_on_device(data); });
  }
}

std::int64_t free_memory(Device device) {
  return device == Device::cpu() ? free_host_memory()
                                 : gpu_memory_info(device).usable(available_memory());
}

std::int64_t gpu_memory(Device device) { return gpu_memory_info(device).total; }

}  // namespace fulmen::runtime

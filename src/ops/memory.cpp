#include "ops/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

#include "kernels/cpu/cpu.h"
#include "ops/environment.h"
#include "ops/gemm_problem.h"

namespace fulmen::ops {
namespace {

/// The number that follows the word `label` in a file, or with no label the one that starts it.
std::optional<std::int64_t> number_in(const std::string& path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::int64_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

/// What a container's control group leaves, if it sets a limit. Cached files don't count as used.
std::optional<std::int64_t> room_in_group(const std::string& folder, const char* limit_file,
                                          const char* used_label) {
  const std::optional<std::int64_t> limit = number_in(folder + limit_file);
  if (!limit) return std::nullopt;
  return *limit - number_in(folder + "memory.stat", used_label).value_or(0);
}

}  // namespace

Tensor::Tensor(DType dtype, std::initializer_list<std::int64_t> shape, Device device, Use use)
    : view_(TensorView::contiguous(nullptr, dtype, shape, device)) {
  const Checks check("allocate", {"the tensor", view_});
  require_host(check);
  if (is_empty(view_)) return;
  std::size_t bytes = size_of(dtype);
  const bool overflows = __builtin_mul_overflow(bytes, view_.shape[0] * view_.strides[0], &bytes);
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  view_.data = overflows ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (view_.data == MAP_FAILED) {
    check.fail(Error::Kind::kDevice, device, " has no memory for ", Extents(shape), " in ", dtype);
  }
  memory_ = {view_.data, Unmap{bytes}};
  madvise(view_.data, bytes, use == Use::kWholly ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void Tensor::Unmap::operator()(void* data) const { munmap(data, bytes); }

std::int64_t free_memory(Device device) {
  require_host(Checks("free_memory", {"the device", TensorView{.device = device}}));
  const std::optional<std::int64_t> kibibytes = number_in("/proc/meminfo", "MemAvailable:");
  std::int64_t bytes =
      kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::optional<std::int64_t> room :
       {room_in_group("/sys/fs/cgroup/", "memory.max", "anon"),
        room_in_group("/sys/fs/cgroup/memory/", "memory.limit_in_bytes", "total_rss")}) {
    bytes = std::min(bytes, room.value_or(bytes));
  }
  return std::max<std::int64_t>(bytes, 0);
}

void copy(const TensorView& from, const TensorView& to, const Context& context) {
  const Argument source{"from", from};
  const Argument target{"to", to};
  const Checks check("copy", target);
  check.input(source);
  check.output(target);
  if (from.rank != 1) check.rank(source, 2, "[M, N] (or [N])");
  check.same_shape(target, source);
  if (from.dtype != to.dtype) {
    check.floating(source);
    check.floating(target);
  }
  require_host(check);
  if (is_empty(from)) return;
  kernels::cpu::copy({.rows = from.rank == 2 ? static_cast<int>(from.shape[0]) : 1,
                      .columns = static_cast<int>(from.shape[from.rank - 1]),
                      .from = matrix_of(from),
                      .to = matrix_of(to)},
                     cpu_threads(check, context));
}

void require_host(const Checks& check) {
  if (check.device().type == Device::Type::kCpu) return;
  check.fail(Error::Kind::kDevice, "can't run on ", check.device(), "; expected the CPU");
}

}  // namespace fulmen::ops

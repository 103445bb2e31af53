// The memory that the engine owns, and copies into and out of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>

#include "fulmen/tensor.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// A contiguous tensor that starts as zeros. On the CPU, only the parts that are written take
/// memory.
class Tensor {
 public:
  /// Memory that will all be written can lie in huge pages.
  enum class Use : std::uint8_t { kPartly, kWholly };

  Tensor() = default;
  Tensor(DType dtype, std::initializer_list<std::int64_t> shape, Device device,
         Use use = Use::kPartly);

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(void* data) const;
  };

  std::unique_ptr<void, Unmap> memory_;
  TensorView view_;
};

/// The bytes that this process could still take on the device, within its container's limit.
std::int64_t free_memory(Device device);

/// Copies [N] or [M, N] to the same shape, and converts between float dtypes.
void copy(const TensorView& from, const TensorView& to, const Context& context);

/// For operations that have only a CPU kernel.
void require_host(const Checks& check);

}  // namespace fulmen::ops

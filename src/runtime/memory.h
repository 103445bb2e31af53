// The memory that the engine owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>

#include "fulmen/tensor.h"

namespace fulmen::runtime {

/// A contiguous tensor that starts as zeros. On the CPU, only the parts that are written take
/// memory.
class Tensor {
 public:
  /// Memory that will all be written can lie in huge pages.
  enum class Use : std::uint8_t { kPartly, kWholly };

  Tensor() = default;
  Tensor(DType dtype, std::initializer_list<std::int64_t> shape, Device device,
         Use use = Use::kPartly);

  /// On the host, where `device` can copy to and from it while the host goes on.
  static Tensor staging_for(Device device, DType dtype, std::initializer_list<std::int64_t> shape);

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  struct Release {
    Device owner;
    bool is_pinned;
    std::size_t bytes;
    void operator()(void* data) const noexcept;
  };

  void allocate(Device owner, bool is_pinned, Use use);

  std::unique_ptr<void, Release> memory_;
  TensorView view_;
};

/// The bytes that this process could still take on the device, within its container's limit.
std::int64_t free_memory(Device device);

/// All of a GPU's memory.
std::int64_t gpu_memory(Device device);

}  // namespace fulmen::runtime

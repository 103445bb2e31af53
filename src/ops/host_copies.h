// Brings values that live on a GPU to the host, so that FULMEN_CHECK can look at them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "fulmen/tensor.h"
#include "ops/checks.h"

namespace fulmen::ops {

class HostCopies {
 public:
  struct Axis {
    std::int64_t size, stride;
  };

  HostCopies(const Checks& check, const Context& context);

  /// True on the CPU. On a GPU, only when it was asked for and the stream may be waited for.
  [[nodiscard]] bool can_read() const { return can_read_; }

  /// Points `data`, unless it is null, at a copy with the same strides that lives as long as this.
  template <typename T>
  void bring(const T*& data, std::initializer_list<Axis> axes) {
    static_assert(sizeof(T) == sizeof(Word));
    data = static_cast<const T*>(copy(data, axes));
  }

 private:
  using Word = std::int32_t;

  const void* copy(const void* data, std::initializer_list<Axis> axes);

  const Checks& check_;
  const Context& context_;
  bool can_read_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace fulmen::ops

// Division by a number that the host knows. A GPU divides in about 25 dependent instructions, which
// shows wherever one thread's latency counts.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/portable.h"

namespace fulmen::kernels {

/// Positive. It divides any int that is not negative.
class Divisor {
 public:
  explicit Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)))),
        reciprocal_(
            static_cast<std::uint32_t>(((std::uint64_t{1} << shift_) + value - 1) / value)) {}

  FULMEN_HOST_DEVICE operator int() const { return value_; }  // NOLINT: it stands for its value.

  friend FULMEN_HOST_DEVICE int operator/(int number, const Divisor& by) {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(number)} * by.reciprocal_ >>
                            by.shift_);
  }
  friend FULMEN_HOST_DEVICE int operator%(int number, const Divisor& by) {
    return number - number / by * by.value_;
  }

 private:
  int value_;
  int shift_;
  std::uint32_t reciprocal_;
};

}  // namespace fulmen::kernels

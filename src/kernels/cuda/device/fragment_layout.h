// Which elements of a warp's 16-row tile each lane holds, for mma.sync and wgmma alike.
//
// A lane holds two rows, 8 apart, and two neighbouring columns out of every 8.
#pragma once

#include <cstdint>

#include "kernels/portable.h"

namespace fulmen::kernels::cuda {

/// Which of the lane's two rows register `i` lies in.
FULMEN_HOST_DEVICE constexpr int fragment_half(int i) { return i / 2 % 2; }

/// Register i's place among the lane's own columns.
FULMEN_HOST_DEVICE constexpr int fragment_slot(int i) { return i / 4 * 2 + i % 2; }

FULMEN_HOST_DEVICE constexpr int fragment_row(int lane, int half) { return lane / 4 + 8 * half; }

FULMEN_HOST_DEVICE constexpr int fragment_column(int lane, int i) {
  return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

/// How many of the lane's columns lie before `column`, which is not negative.
FULMEN_HOST_DEVICE constexpr int slots_before(int lane, int column) {
  const int shifted = column + 8 - lane % 4 * 2;
  return (shifted >> 3) * 2 - 2 + min(shifted & 7, 2);
}

/// Where to keep a value for `column`, so that a lane finds four of its own in one 16-byte load.
FULMEN_HOST_DEVICE constexpr int lane_order(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

/// The lowest `count` bits; any count is allowed.
FULMEN_HOST_DEVICE constexpr std::uint32_t low_bits(int count) {
  return count >= 32 ? ~0U : (1U << max(count, 0)) - 1;
}

}  // namespace fulmen::kernels::cuda

// The bits and indices with which GPUs read integer weights. Free of CUDA's headers, for the tests.
#pragma once

#include <cstdint>

#include "kernels/integers.h"

namespace fulmen::kernels::cuda {

/// prmt: nibble i of `selector`, 0 to 7, says which of the eight bytes becomes byte i.
FULMEN_HOST_DEVICE std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high,
                                               std::uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
#endif
}

/// From this number on fp16 steps by 1, so its lowest bits are an integer that is added.
inline constexpr float kNibbleBias = 1024;

/// The two values in one byte of `word`, each plus the bias, as a pair of fp16.
FULMEN_HOST_DEVICE std::uint32_t biased_nibbles(std::uint32_t word, int byte) {
  return (permute_bytes(word, word >> 4, 0x0400 + 0x0101 * byte) & 0x000F000FU) | 0x64006400U;
}

/// The same as a pair of bf16, with no shift: the bits n, up to 255, stand for n 2^-133.
FULMEN_HOST_DEVICE std::uint32_t subnormal_nibbles(std::uint32_t word, int byte) {
  return permute_bytes(word, word, 0x1111 * byte) & 0x00F0000FU;
}
/// 2^127 and 2^123, which take that pair to a 64th of its values.
inline constexpr std::uint32_t kNibbleUnits = 0x7D007F00U;

// In Hopper's small-M kernel, lane q of a quad holds the groups of quarter q of a K tile: one for
// each 32 elements.

/// With mma.sync a lane keeps its own 64 elements of 4 bits, and takes run `quarter ^ step` of 16
/// at a step. The XOR of these two selects that run's group from the lane's two.
FULMEN_HOST_DEVICE constexpr std::uint32_t group_selector(int quarter) {
  return 0x3210 + 0x4444 * (quarter / 2);
}
FULMEN_HOST_DEVICE constexpr std::uint32_t group_selector_step(int step) {
  return 0x4444 * (step / 2);
}

/// Where the group for one register of a wgmma operand of 128 8-bit weights is held.
struct GroupHolder {
  int quarter;
  int half;  ///< The lane's upper or lower row.
};
FULMEN_HOST_DEVICE constexpr GroupHolder group_holder(int pair) { return {pair / 8, pair % 2}; }

}  // namespace fulmen::kernels::cuda

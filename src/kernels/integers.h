// Integer weights in groups along K, as AWQ and GPTQ make them. An element is (value - zero) scale.
//
// A 4-bit value is 0 to 15, two to a byte with the even one in the low half, and an 8-bit one is an
// int8. Each group has one word of 32 bits, so that a single load brings all that it needs: the
// scale as fp32, with the zero point, an int8, in the place of its lowest byte. The 16 significant
// bits that are left hold any fp16 or bf16 scale exactly.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/portable.h"

namespace fulmen::kernels::integers {

/// A group is a power of two from this on, or a whole row, which is a multiple of it.
inline constexpr int kLeastGroup = 32;
inline constexpr int kUsualGroup = 128;

/// Element k of a row lies in group k >> group_shift(group).
FULMEN_HOST_DEVICE constexpr int group_shift(int group) {
  int shift = 5;
  while (1 << shift < group) ++shift;
  return shift;
}

FULMEN_HOST_DEVICE constexpr float scale_of(std::uint32_t word) {
  return std::bit_cast<float>(word & ~0xFFU);
}
FULMEN_HOST_DEVICE constexpr int zero_of(std::uint32_t word) {
  return static_cast<int>((word & 0xFF) ^ 0x80) - 0x80;
}
/// Rounds the scale to the nearest that fits.
FULMEN_HOST_DEVICE constexpr std::uint32_t word_of(float scale, int zero) {
  return ((std::bit_cast<std::uint32_t>(scale) + 0x80) & ~0xFFU) | (zero & 0xFF);
}

/// Of element k of a row. `packing` is 2 for 4 bits, and 1 for 8.
FULMEN_HOST_DEVICE constexpr int value_at(const std::uint8_t* row, int k, int packing) {
  return packing == 2 ? row[k / 2] >> k % 2 * 4 & 15 : zero_of(row[k]);
}

/// Rounds one group of `value(i)`, writes it with `put(i / packing, byte)`, and returns its word.
/// The codes span the group's range and 0. The scale is rounded up to 8 significant bits, so that
/// fp16 and bf16 kernels multiply by the same one. It is NaN if a value is not finite.
template <typename Value, typename Put>
FULMEN_HOST_DEVICE std::uint32_t round_group(const Value& value, int size, int packing,
                                             const Put& put) {
  const float steps = packing == 2 ? 15 : 255;
  const int lowest = packing == 2 ? 0 : -128;
  float low = 0;
  float high = 0;
  float poison = 0;
  for (int i = 0; i < size; ++i) {
    const float x = value(i);
    low = min(low, x);
    high = max(high, x);
    poison += x * 0;
  }
  const float least = max(high / steps - low / steps, 0x1p-110F);
  const float scale =
      poison == 0 ? std::bit_cast<float>((std::bit_cast<std::uint32_t>(least) + 0xFFFF) & ~0xFFFFU)
                  : std::numeric_limits<float>::quiet_NaN();
  // Floats near kRounder are whole numbers. NaN becomes 0.
  const auto code = [&](float x, float offset) {
    constexpr float kRounder = 0x1.8p23F;
    return static_cast<int>(min(max(0.0F, (x / scale + kRounder) - kRounder + offset), steps));
  };
  const int zero = code(-low, 0);
  for (int i = 0; i < size; i += packing) {
    int byte = code(value(i), static_cast<float>(zero)) + lowest;
    if (packing == 2) byte |= code(value(i + 1), static_cast<float>(zero)) << 4;
    put(i / packing, static_cast<std::uint8_t>(byte));
  }
  return word_of(scale, zero + lowest);
}

}  // namespace fulmen::kernels::integers

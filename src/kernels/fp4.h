// 4-bit weights. A value is e2m1, two to a byte with the even one in the low half. Each block of a
// row has a one-byte scale, and each row an fp32 one.
//
//   format   block   its scale
//   MXFP4    32      uint8 s, meaning 2^(s - 127); 255 is NaN
//   NVFP4    16      e4m3
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "fulmen/dtype.h"
#include "kernels/portable.h"

namespace fulmen::kernels::fp4 {

inline constexpr float kLargest = 6;
inline constexpr float kLargestE4m3 = 448;

/// A format goes by the dtype of its blocks' scales.
FULMEN_HOST_DEVICE constexpr int block_size(DType scales) {
  return scales == DType::kUInt8 ? 32 : 16;
}

FULMEN_HOST_DEVICE constexpr float value_of(unsigned code) {
  const unsigned size = code & 7;
  const unsigned halves = size < 2 ? size : (2 + size % 2) << (size / 2 - 1);
  return ((code & 8) != 0 ? -0.5F : 0.5F) * static_cast<float>(halves);
}

/// The nearest, with ties to the even code. NaN becomes 0, as its block's scale is NaN too.
FULMEN_HOST_DEVICE constexpr unsigned code_of(float value) {
  const float size = value < 0 ? -value : value;
  const unsigned code = unsigned{size > 0.25F} + unsigned{size >= 0.75F} + unsigned{size > 1.25F} +
                        unsigned{size >= 1.75F} + unsigned{size > 2.5F} + unsigned{size >= 3.5F} +
                        unsigned{size > 5.0F};
  return value < 0 && code != 0 ? code | 8 : code;
}

FULMEN_HOST_DEVICE constexpr float scale_of(unsigned byte, DType scales) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  if (scales == DType::kUInt8) {
    return byte == 255 ? kNan : std::bit_cast<float>(byte == 0 ? 1U << 22 : byte << 23);
  }
  const unsigned bits = byte & 0x7F;
  const float size = bits < 8 ? static_cast<float>(bits) * 0x1p-9F
                              : std::bit_cast<float>((bits << 20) + ((127 - 7) << 23));
  return bits == 0x7F ? kNan : (byte == bits ? size : -size);
}

/// Leaves the whole range of e4m3 to an NVFP4 row's blocks. MXFP4 needs none.
FULMEN_HOST_DEVICE constexpr float row_scale(float largest, DType scales) {
  if (scales == DType::kUInt8 || largest == 0) return 1;
  return max(largest / (kLargest * kLargestE4m3), 0x1p-110F);
}

/// For a block whose largest magnitude, divided by the row's scale, is `largest`. It is never 0.
FULMEN_HOST_DEVICE constexpr unsigned block_scale(float largest, DType scales) {
  const bool is_finite = largest <= std::numeric_limits<float>::max();
  if (scales == DType::kUInt8) {
    // Takes it to between 3.5 and 7. From 7 on, clipping at 6 would cost more than coarser steps.
    const unsigned exponent = (std::bit_cast<unsigned>(largest) + (1U << 21)) >> 23;
    return is_finite ? clamped(exponent, 3U, 254U) - 2 : 255;
  }
  if (!is_finite) return 0x7F;
  const float wanted = min(largest / kLargest, kLargestE4m3);
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is never negative.
  if (wanted < 0x1p-6F) return max(static_cast<unsigned>(wanted * 0x1p9F + 0.5F), 1U);
  const auto bits = std::bit_cast<unsigned>(wanted) - ((127 - 7) << 23);
  return (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
}

/// Compares the bits, among which NaN is the largest.
FULMEN_HOST_DEVICE constexpr float larger_magnitude(float size, float value) {
  return std::bit_cast<float>(
      max(std::bit_cast<unsigned>(size), std::bit_cast<unsigned>(value) & 0x7FFFFFFFU));
}

/// Rounds one block of `value(i)`, writes it with `put(i / 2, byte)`, and returns its scale.
template <typename Value, typename Put>
FULMEN_HOST_DEVICE std::uint8_t round_block(const Value& value, float row, DType scales,
                                            const Put& put) {
  float largest = 0;
  for (int i = 0; i < block_size(scales); ++i) largest = larger_magnitude(largest, value(i));
  const unsigned byte = block_scale(largest / row, scales);
  const float step = scale_of(byte, scales) * row;
  for (int i = 0; i < block_size(scales); i += 2) {
    put(i / 2,
        static_cast<std::uint8_t>(code_of(value(i) / step) | code_of(value(i + 1) / step) << 4));
  }
  return static_cast<std::uint8_t>(byte);
}

}  // namespace fulmen::kernels::fp4

// Packs bf16 for Isa::multiply_bf16_pairs. A word holds two neighbours along K, the first in its
// low half, and zeros pad K to a whole vector of words.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/isa.h"

namespace fulmen::kernels::cpu {

inline int pair_words(int k) { return round_up(ceil_div(k, 2), kMaxLanes); }

inline float pair_of(std::uint32_t first, std::uint32_t second) {
  return std::bit_cast<float>(first | second << 16);
}

/// From a vector along K.
inline void pack_pairs(const Elements& from, float* to) {
  const auto* data = static_cast<const std::uint16_t*>(from.data);
  const auto at = [&](int i) { return data[i * from.stride]; };
  const int whole = from.size / 2;
  if (from.stride == 1) {
    std::memcpy(to, data, whole * sizeof(float));
  } else {
    for (int i = 0; i < whole; ++i) to[i] = pair_of(at(2 * i), at(2 * i + 1));
  }
  std::fill(to + whole, to + pair_words(from.size), 0.0F);
  if (from.size % 2 == 1) to[whole] = pair_of(at(from.size - 1), 0);
}

/// From contiguous rows, one for each k, to half as many. Their ends get zeros up to a whole
/// vector.
inline void interleave_pairs(const ElementRows& from, Tile to) {
  const int size = from.first.size;
  for (int k = 0; k < from.count; k += 2) {
    const auto* first = static_cast<const std::uint16_t*>(from.first.data) + k * from.step;
    float* words = to.row(k / 2);
    if (k + 1 < from.count) {
      for (int j = 0; j < size; ++j) words[j] = pair_of(first[j], first[from.step + j]);
    } else {
      for (int j = 0; j < size; ++j) words[j] = pair_of(first[j], 0);
    }
    std::fill(words + size, words + round_up(size, kMaxLanes), 0.0F);
  }
  for (int word = ceil_div(from.count, 2); word < pair_words(from.count); ++word) {
    std::fill_n(to.row(word), round_up(size, kMaxLanes), 0.0F);
  }
}

}  // namespace fulmen::kernels::cpu

// Register tiles: a warp's 16 rows of a tensor-core product. fragment_layout.h has the layout.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/fragment_layout.h"
#include "kernels/cuda/device/numeric.cuh"
#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

/// A member that only some configurations have.
struct Absent {};
template <bool kPresent, typename Member>
using Optional = std::conditional_t<kPresent, Member, Absent>;

/// 16 x kColumns in fp32, or in int32 for products of integers.
template <int kColumns, typename Value = float>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  Value values[kSize];

  FULMEN_DEVICE Value& operator[](int i) { return values[i]; }
  FULMEN_DEVICE Value operator[](int i) const { return values[i]; }

  FULMEN_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = 0;
  }

  FULMEN_DEVICE void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= factors[fragment_half(i)];
  }

  /// Replaces everything outside each row's `kept` columns with `fill`. It selects, so whatever was
  /// there is gone, NaN included. Bit masks cost one instruction for each element, where comparing
  /// columns would cost three.
  FULMEN_DEVICE void keep_columns(const Range (&kept)[2], float fill) {
    constexpr int kWords = ceil_div(kColumns / 4, 32);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int begin = slots_before(lane_index(), clamped(kept[half].begin, 0, kColumns));
      const int end = slots_before(lane_index(), clamped(kept[half].end, 0, kColumns));
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const std::uint32_t bits = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word);
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (fragment_half(i) != half || fragment_slot(i) / 32 != word) continue;
          if ((bits & (1U << fragment_slot(i) % 32)) == 0) values[i] = fill;
        }
      }
    }
  }
};

/// 16 x kColumns in 16-bit pairs: the left operand of a product. Pair i holds an accumulator's
/// registers 2i and 2i + 1, so one product's result feeds the next without leaving its lane.
template <typename T, int kColumns>
struct Operand {
  static constexpr int kSize = kColumns / 4;
  std::uint32_t pairs[kSize];

  /// Takes the source's columns from `column` on, which the compiler must know.
  template <int kSourceColumns>
  FULMEN_DEVICE void round_from(const Accumulator<kSourceColumns>& source, int column = 0) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      pairs[i] = pack_pair<T>(source[column / 2 + 2 * i], source[column / 2 + 2 * i + 1]);
    }
  }
};

}  // namespace fulmen::kernels::cuda

// Dropout's decisions (kernels/dropout.h) for a warp's 16 rows of scores.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/fragment.cuh"
#include "kernels/dropout.h"

namespace fulmen::kernels::cuda {

/// A bit for each register of an accumulator. When kTransposed, rows are keys and columns queries.
template <int kColumns, bool kTransposed>
class DroppedScores {
 public:
  static constexpr int kWords = ceil_div(kColumns, 64);

  /// The scores start at `query` and `key`, which are multiples of 16. For every four squares, each
  /// lane decides one cell, and then fetches its own bits of each square from another lane.
  FULMEN_DEVICE void draw(const DropoutStream& stream, const DropoutThreshold& threshold, int query,
                          int key) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const std::uint32_t cell = own_cell(stream, threshold, query, key, word);
      gather(word, [&](int lane) { return __shfl_sync(kWholeWarp, cell, lane); });
    }
  }

  static FULMEN_DEVICE std::uint32_t own_cell(const DropoutStream& stream,
                                              const DropoutThreshold& threshold, int query, int key,
                                              int word) {
    const int lane = lane_index();
    const int square = 4 * word + lane / 8;
    return stream.dropped(query / 4 + (kTransposed ? 4 * square : 0) + lane / 2 % 4,
                          key / 8 + (kTransposed ? 0 : 2 * square) + lane % 2, threshold);
  }

  /// cell_of(lane) is that lane's own_cell.
  template <typename CellOf>
  FULMEN_DEVICE void gather(int word, const CellOf& cell_of) {
    const int row = fragment_row(lane_index(), 0);
    const int column = fragment_column(lane_index(), 0);
    const int own_query = kTransposed ? column : row;
    const int own_key = kTransposed ? row : column;
    const int source = DropoutStream::cell_row(own_query) * 2 + DropoutStream::cell_column(own_key);
    const int shift = DropoutStream::bit_of(own_query, own_key);
    words_[word] = 0;
#pragma unroll
    for (int i = 0; i < min(kColumns / 16 - 4 * word, 4); ++i) {
      const std::uint32_t bits = cell_of(8 * i + source);
      words_[word] |=
          __funnelshift_r(bits, bits, shift - kSquareShift * i) & kOwnBits << kSquareShift * i;
    }
  }

  FULMEN_DEVICE void clear_in(Accumulator<kColumns>& tile) const {
#pragma unroll
    for (int i = 0; i < tile.kSize; ++i) tile[i] = is_dropped(i) ? 0.0F : tile[i];
  }

  template <typename T>
  FULMEN_DEVICE void clear_in(Operand<T, kColumns>& tile) const {
#pragma unroll
    for (int i = 0; i < 2 * tile.kSize; ++i) {
      if (is_dropped(i)) tile.pairs[i / 2] &= i % 2 == 0 ? 0xFFFF0000U : 0xFFFFU;
    }
  }

  /// A copy with the dropped probabilities cleared. prmt spreads a byte's top bit, which makes a
  /// pair's mask in one instruction, but takes registers that the callers of `clear_in` lack.
  template <typename T>
  FULMEN_DEVICE Operand<T, kColumns> kept_of(const Operand<T, kColumns>& tile) const {
    Operand<T, kColumns> kept;
#pragma unroll
    for (int i = 0; i < tile.kSize; ++i) {
      const std::uint32_t word = words_[i / 16];
      const int low = bit_of(2 * i), high = bit_of(2 * i + 1);
      std::uint32_t mask;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(mask)
          : "r"(word << (7 - low % 8)), "r"(word << (7 - high % 8)),
            "r"(0xCC88 + low / 8 * 0x11 + high / 8 * 0x1100));
      kept.pairs[i] = tile.pairs[i] & ~mask;
    }
    return kept;
  }

 private:
  /// Lane 0's bits of a cell, and how four squares' bits interleave in a word.
  static constexpr std::uint32_t kOwnBits = kTransposed ? 0x11111111 : 0x03030303;
  static constexpr int kSquareShift = kTransposed ? 1 : 2;

  /// In its word.
  static FULMEN_DEVICE int bit_of(int i) {
    const int row = fragment_row(0, fragment_half(i));
    const int column = fragment_column(0, i % 8);
    const int bit = DropoutStream::bit_of(kTransposed ? column : row, kTransposed ? row : column);
    return bit + i / 8 % 4 * kSquareShift;
  }

  FULMEN_DEVICE bool is_dropped(int i) const { return (words_[i / 32] & 1U << bit_of(i)) != 0; }

  std::uint32_t words_[kWords] = {};
};

}  // namespace fulmen::kernels::cuda

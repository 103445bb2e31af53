// Panels: 64 columns of some rows in shared memory. Kernels that take a head panel by panel serve
// every head dim with one build.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/head_rows.cuh"
#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/params/attention.h"

namespace fulmen::kernels::cuda {

inline constexpr int kPanelColumns = 64;
/// Half a panel. Products skip a strip that lies past the head dim.
inline constexpr int kStripColumns = 32;
/// The threads of a block, which copy a panel together.
inline constexpr int kPanelThreads = 128;
inline constexpr int kPanelWarps = kPanelThreads / 32;

template <typename T>
struct Panel {
  static constexpr int kElementBytes = sizeof(T);
  /// The padding puts the chunks of eight neighbouring rows in different banks.
  static constexpr int kRowBytes = kPanelColumns * kElementBytes + 16;

  std::uint32_t address;

  FULMEN_DEVICE std::uint32_t at(int row, int column) const {
    return address + row * kRowBytes + column * kElementBytes;
  }
  FULMEN_DEVICE Panel from_row(int row) const { return {at(row, 0)}; }
};

/// A thread's 16 bytes in each of the rows `row`, `row` + kRowStep, ... of a panel.
template <typename T>
struct PanelShare {
  static constexpr int kColumns = 16 / Panel<T>::kElementBytes;
  static constexpr int kLanes = kPanelColumns / kColumns;
  static constexpr int kRowStep = kPanelThreads / kLanes;

  int row = static_cast<int>(threadIdx.x / kLanes);
  int column = static_cast<int>(threadIdx.x % kLanes) * kColumns;
};

/// Starts to copy a panel, with zeros for what lies outside.
template <int kRows, typename T>
FULMEN_DEVICE void copy_panel(Panel<T> to, const HeadRows<T>& source, int first_row,
                              int first_column) {
  const PanelShare<T> share;
  const int bytes = source.chunk_bytes(first_row, first_column + share.column);
  const int left = source.rows - first_row - share.row;
  const T* from = source.from(first_row + share.row).data + first_column + share.column;
#pragma unroll
  for (int row = 0; row < kRows; row += share.kRowStep) {
    copy_chunk_padded(to.at(share.row + row, share.column), from, row < left ? bytes : 0);
    from += share.kRowStep * source.stride;
  }
}

/// A product of 16-bit factors, in the form of those in split_float.cuh.
template <typename T>
struct HalfProduct {
  using Left = Fragment;

  static FULMEN_DEVICE Left left(const std::uint32_t (&bits)[4]) {
    return {{bits[0], bits[1], bits[2], bits[3]}};
  }
  static FULMEN_DEVICE uint2 right(const std::uint32_t (&bits)[2]) { return {bits[0], bits[1]}; }
  static FULMEN_DEVICE void add(float* sums, const Left& a, uint2 b) { mma<T>(sums, a, b.x, b.y); }
};

/// sums += left rightᵀ over the first `columns` of both, or all. A warp takes kTiles x 16 rows of
/// `left`. Product multiplies 32 bytes of each row at a time, as those in split_float.cuh do.
template <typename Product, typename T, int kRightRows, int kTiles>
FULMEN_DEVICE void add_row_products(Accumulator<kRightRows> (&sums)[kTiles], Panel<T> left,
                                    Panel<T> right, int columns) {
  constexpr int kDepth = 32 / Panel<T>::kElementBytes;
  const int lane = lane_index();
  const Panel<T> lane_left{left.at(lane % 16, lane / 16 * (kDepth / 2))};
  const Panel<T> lane_right{right.at(lane % 8 + lane / 16 * 8, lane / 8 % 2 * (kDepth / 2))};
#pragma unroll
  for (int column = 0; column < kPanelColumns; column += kDepth) {
    if (column == kStripColumns && columns <= kStripColumns) break;
    typename Product::Left a[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      a[tile] = Product::left(load_matrices<false>(lane_left.at(16 * tile, column)).words);
    }
#pragma unroll
    for (int row = 0; row < kRightRows; row += 16) {
      const Fragment loaded = load_matrices<false>(lane_right.at(row, column));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto b = Product::right({loaded.words[2 * half], loaded.words[2 * half + 1]});
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          Product::add(&sums[tile][row / 2 + 4 * half], a[tile], b);
        }
      }
    }
  }
}

/// The same, added outside the tensor cores, whose truncation would add up over many panels.
template <typename Product, typename T, int kRightRows, int kTiles>
FULMEN_DEVICE void add_rounded_row_products(Accumulator<kRightRows> (&sums)[kTiles], Panel<T> left,
                                            Panel<T> right, int columns) {
  Accumulator<kRightRows> parts[kTiles] = {};
  add_row_products<Product>(parts, left, right, columns);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < parts[0].kSize; ++i) sums[tile][i] += parts[tile][i];
  }
}

}  // namespace fulmen::kernels::cuda

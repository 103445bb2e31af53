// Tiles in shared memory, and their moves to and from registers.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/fragment.cuh"
#include "kernels/cuda/device/sm90/barrier.cuh"
#include "kernels/cuda/device/sm90/tile_layout.h"

namespace fulmen::kernels::sm90 {

using cuda::Accumulator;
using cuda::Operand;
using cuda::Optional;

template <typename T, int kRows, int kColumns, int kPanelColumns = panel_columns(kColumns)>
struct alignas(1024) SharedTile : TileLayout<kRows, kColumns, kPanelColumns> {
  using Layout = TileLayout<kRows, kColumns, kPanelColumns>;
  using Element = T;

  FULMEN_DEVICE std::uint32_t address() const { return shared_address(bytes); }

  /// Reads the warp's 16 rows from `row` on.
  FULMEN_DEVICE void read(int row, Operand<T, kColumns>& target) const {
    const std::uint32_t start = lane_address(row, 0);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      std::uint32_t* pairs = &target.pairs[4 * step];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                   : "r"(moved(start, step))
                   : "memory");
    }
  }

  /// Writes the warp's 16 rows at `row` and `column`. The columns start a panel or stay inside one
  /// aligned run of their own width. TMA and wgmma see them only after fence_shared_for_async.
  template <int kWidth>
  FULMEN_DEVICE void write(int row, int column, const Operand<T, kWidth>& source) {
    const std::uint32_t start = lane_address(row, column);
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      const std::uint32_t* pairs = &source.pairs[4 * step];
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(pairs[0]),
          "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(moved(start, step))
          : "memory");
    }
  }

  unsigned char bytes[Layout::kBytes];

 private:
  /// The 16-byte row that this lane names in a 16 x 16 ldmatrix or stmatrix.
  FULMEN_DEVICE std::uint32_t lane_address(int row, int column) const {
    const int lane = cuda::lane_index();
    return address() + Layout::offset(row + lane % 16, column + lane / 16 * 8);
  }

  /// The same, 16 * step columns on. Inside a panel the swizzle turns that sum into an XOR.
  static FULMEN_DEVICE std::uint32_t moved(std::uint32_t start, int step) {
    const int column = 16 * step;
    return (start ^ column % kPanelColumns * 2) + column / kPanelColumns * Layout::kPanelBytes;
  }
};

}  // namespace fulmen::kernels::sm90

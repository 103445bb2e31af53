// Tiles in shared memory, and one warp's products of them.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/sm80/mma.cuh"
#include "kernels/cuda/device/sm80/tile_layout.h"

namespace fulmen::kernels::sm80 {

template <typename T, int kRows, int kTileColumns>
struct alignas(128) SharedTile : TileLayout<kRows, kTileColumns * sizeof(T) / kChunkBytes> {
  using Layout = TileLayout<kRows, kTileColumns * sizeof(T) / kChunkBytes>;
  using Element = T;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kChunkColumns = kChunkBytes / sizeof(T);

  FULMEN_DEVICE std::uint32_t address() const { return cuda::shared_address(bytes); }

  FULMEN_DEVICE void* chunk(unsigned row, unsigned index) {
    return bytes + Layout::offset(row, index);
  }

  /// Writes the warp's 16 rows at `row` and `column`, which are multiples of 8.
  template <int kWidth>
  FULMEN_DEVICE void write(unsigned row, unsigned column, const Operand<T, kWidth>& source) {
    const unsigned lane = cuda::lane_index();
#pragma unroll
    for (int i = 0; i < source.kSize; ++i) {
      const unsigned place = Layout::offset(lane / 4, column / 8 + i / 2) + lane % 4 * 4;
      *reinterpret_cast<std::uint32_t*>(bytes + place + (row + i % 2 * 8) * Layout::kPitch) =
          source.pairs[i];
    }
  }

  unsigned char bytes[Layout::kBytes];
};

/// A factor of a product, from some corner of a tile on. Its lines, which are the rows of a left
/// factor and the columns of a right one, are the tile's rows; or its columns when kTransposed.
template <typename Tile, bool kTransposed>
struct Factor {
  using Element = typename Tile::Element;
  static_assert(!kTransposed || sizeof(Element) == 2, "ldmatrix transposes 16-bit elements only");

  std::uint32_t start;  ///< Of the corner's row in the first panel.
  unsigned chunk;       ///< Of the corner.

  /// Lines 16 slab to 16 slab + 15, at a step of the depth.
  FULMEN_DEVICE Fragment left(int slab, int step) const { return load<!kTransposed>(slab, step); }
  FULMEN_DEVICE Fragment right(int slab, int step) const { return load<kTransposed>(slab, step); }

 private:
  /// kDownFirst: whether a fragment's second word lies below its first in the tile, or beside it.
  template <bool kDownFirst>
  FULMEN_DEVICE Fragment load(int slab, int step) const {
    const unsigned lane = cuda::lane_index();
    const unsigned row = kDownFirst ? lane % 16 : lane % 8 + lane / 16 * 8;
    const unsigned side = kDownFirst ? lane / 16 : lane / 8 % 2;
    const unsigned across = 2 * (kTransposed ? slab : step);
    const unsigned down = 16 * (kTransposed ? step : slab);
    // Whole panels and rows stay apart from the swizzle, and so become the instruction's constant.
    const unsigned panels = across / Tile::kPanelChunks * Tile::kPanelBytes;
    const unsigned swizzled = Tile::offset(row, chunk + across % Tile::kPanelChunks + side);
    return load_matrices<kTransposed>(start + swizzled + (panels + down * Tile::kPitch));
  }
};

/// The corner's row is a multiple of 8, and its column of a chunk.
template <typename Tile>
FULMEN_DEVICE Factor<Tile, false> rows_of(const Tile& tile, unsigned row = 0, unsigned column = 0) {
  return {tile.address() + row * Tile::kPitch, column / Tile::kChunkColumns};
}

template <typename Tile>
FULMEN_DEVICE Factor<Tile, true> columns_of(const Tile& tile, unsigned row = 0,
                                            unsigned column = 0) {
  return {tile.address() + row * Tile::kPitch, column / Tile::kChunkColumns};
}

/// A left factor in registers, as slabs of 16 rows.
template <typename T, int kSlabs, int kColumns>
struct HeldRows {
  Operand<T, kColumns> slabs[kSlabs];

  FULMEN_DEVICE Fragment left(int slab, int step) const { return fragment_of(slabs[slab], step); }

  template <typename Source>
  FULMEN_DEVICE void read(const Source& source) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        const Fragment fragment = source.left(slab, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) slabs[slab].pairs[4 * step + i] = fragment.words[i];
      }
    }
  }
};

template <int kSlabs, int kColumns, typename Value>
FULMEN_DEVICE void clear(Accumulator<kColumns, Value> (&sums)[kSlabs]) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) sums[slab].clear();
}

/// sums += left right, over kDepth elements. Each fragment is loaded once, so shared memory
/// limits the speed less the more slabs there are.
template <int kDepth, int kSlabs, int kColumns, typename Value, typename Left, typename Right>
FULMEN_DEVICE void multiply(Accumulator<kColumns, Value> (&sums)[kSlabs], const Left& left,
                            const Right& right) {
  using T = typename Right::Element;
#pragma unroll
  for (int step = 0; step < kDepth * static_cast<int>(sizeof(T)) / 32; ++step) {
    Fragment rows[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) rows[slab] = left.left(slab, step);
#pragma unroll
    for (int group = 0; group < kColumns / 16; ++group) {
      const Fragment columns = right.right(group, step);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma<T>(&sums[slab].values[8 * group], rows[slab], columns);
      }
    }
  }
}

}  // namespace fulmen::kernels::sm80

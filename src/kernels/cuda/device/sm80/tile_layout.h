// How a tile lies in shared memory, so that ldmatrix and cp.async meet no bank conflict.
//
// A row is made of 16-byte chunks. A tile is cut into panels 8 chunks wide (4 or 2 where 8 doesn't
// divide its width), and each panel is stored row by row. Chunks are swizzled inside their panel,
// so that eight rows of one column of chunks lie in different banks.
#pragma once

#include "kernels/portable.h"

namespace fulmen::kernels::sm80 {

inline constexpr int kChunkBytes = 16;

template <int kTileRows, int kRowChunks>
struct TileLayout {
  static constexpr int kRows = kTileRows;
  static constexpr int kChunks = kRowChunks;
  static constexpr int kPanelChunks = kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : 2;
  static constexpr int kPitch = kPanelChunks * kChunkBytes;  ///< From a row to the next.
  static constexpr int kPanelBytes = kRows * kPitch;
  static constexpr int kBytes = kRows * kChunks * kChunkBytes;
  static_assert(kRows % 8 == 0 && kChunks % 2 == 0);

  /// In bytes. The swizzle repeats every 8 rows, so a multiple of 8 rows is a multiple of kPitch.
  static FULMEN_HOST_DEVICE constexpr unsigned offset(unsigned row, unsigned chunk) {
    const unsigned swizzled = chunk % kPanelChunks ^ row % 8 / (8 / kPanelChunks);
    return chunk / kPanelChunks * kPanelBytes + row * kPitch + swizzled * kChunkBytes;
  }
};

}  // namespace fulmen::kernels::sm80

// How a tile of 16-bit elements lies in shared memory, for TMA, wgmma and ldmatrix alike.
//
// A tile is cut into panels of 64 columns (32 or 16 where 64 doesn't divide its width), and each
// panel is stored row by row. The 16-byte chunks of a row are swizzled, so that eight rows of one
// column of chunks lie in different banks.
#pragma once

#include <cstdint>

#include "kernels/portable.h"

namespace fulmen::kernels::sm90 {

FULMEN_HOST_DEVICE constexpr int panel_columns(int columns) {
  if (columns % 64 == 0) return 64;
  return columns % 32 == 0 ? 32 : 16;
}

template <int kTileRows, int kTileColumns, int kColumnsInPanel = panel_columns(kTileColumns)>
struct TileLayout {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kPanelColumns = kColumnsInPanel;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0);

  /// An element's byte offset before swizzling, which is how TMA and wgmma are told a place.
  static FULMEN_HOST_DEVICE constexpr int plain_offset(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * 2;
  }

  /// Where the element really is.
  static FULMEN_HOST_DEVICE constexpr int offset(int row, int column) {
    const int plain = plain_offset(row, column);
    return plain ^ (plain >> 3 & (kRowBytes - 16));
  }

  // A wgmma descriptor, but for the address in its lowest 14 bits. The low word has the step
  // between panels, and the high word the step between groups of 8 rows and the swizzle mode.
  static constexpr std::uint32_t kDescriptorLow = (kPanelBytes / 16U) << 16;
  static constexpr std::uint32_t kDescriptorHigh = 8U * kRowBytes / 16 | (kRowBytes == 128  ? 1U
                                                                          : kRowBytes == 64 ? 2U
                                                                                            : 3U)
                                                                             << 30;
};

}  // namespace fulmen::kernels::sm90

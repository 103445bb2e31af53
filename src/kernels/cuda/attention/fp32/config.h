// The tiles of the fp32 kernels.
#pragma once

#include "kernels/portable.h"

namespace fulmen::kernels::fp32 {

/// The walked rows of a step.
inline constexpr int kStepRows = 32;
/// The width of every build but the narrow ones.
inline constexpr int kWideColumns = 128;

/// A block of four warps owns some rows (queries, or keys for dk and dv) and walks over the others.
struct Config {
  int tiles;   ///< Of 16 own rows, for each warp.
  int width;   ///< Columns of a result. Wider heads are cut into slices, each with its own block.
  int blocks;  ///< For each multiprocessor, as far as registers go.

  [[nodiscard]] FULMEN_HOST_DEVICE constexpr int own_rows() const { return 64 * tiles; }
  /// Whether every head is one panel. Only such heads get the narrowest kernels.
  [[nodiscard]] FULMEN_HOST_DEVICE constexpr bool narrow() const { return width == 64; }
};

}  // namespace fulmen::kernels::fp32

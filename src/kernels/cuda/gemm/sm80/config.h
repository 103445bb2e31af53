// The tiles that the mma.sync GEMM kernel is compiled for.
#pragma once

#include "kernels/cuda/gemm/plan.h"

namespace fulmen::kernels::sm80 {

using cuda::GemmPlan;
using cuda::kKTileBytes;

/// Tokens are rows of a, and weights are rows of b.
struct GemmTile {
  int tokens = 0;
  int weights = 0;
  int token_warps = 0;
  int weight_warps = 0;
  int neighbours = 0;  ///< Blocks for which a multiprocessor has registers.
  int cycles = 0;      ///< What a K tile costs, relative to the other tiles.

  [[nodiscard]] constexpr int threads() const { return 32 * token_warps * weight_warps; }
  [[nodiscard]] constexpr int sum_count() const { return tokens * weights; }
  /// Padded against bank conflicts.
  [[nodiscard]] constexpr int sum_pitch() const { return weights + 4; }
  /// `token_panels` is 2 when a has twice the bits of b.
  [[nodiscard]] constexpr int stage_bytes(int token_panels) const {
    return (tokens * token_panels + weights) * kKTileBytes;
  }
  /// The ring ends up holding the accumulators.
  [[nodiscard]] constexpr int shared_bytes(int token_panels, int stages) const {
    return max(stages * stage_bytes(token_panels), 4 * tokens * sum_pitch());
  }
};

inline constexpr GemmTile kGemmTiles[] = {{128, 256, 2, 4, 1, 1800},
                                          {128, 128, 2, 4, 1, 1100},
                                          {64, 128, 1, 4, 2, 640},
                                          {16, 64, 1, 4, 4, 0}};
/// The first has no registers left for dequantising or for scales along K.
inline constexpr int kLargestTile = 0;
inline constexpr int kSmallMTile = 3;

/// The two larger tiles' rings have just so many stages, since choosing a wait would cost their
/// loops time.
inline constexpr int kUsualStages = 3;
inline constexpr int kFirstFlexibleTile = 2;

/// 4-bit weights have one tile, whose K tiles have so many elements and whose ring has only tokens.
inline constexpr int kFourBitTile = 2;
inline constexpr int kFourBitK = 128;
inline constexpr int kFourBitBytes = kUsualStages * kGemmTiles[kFourBitTile].tokens * 2 * kFourBitK;
inline constexpr int kFourBitNeighbours = 2;

inline int token_panels(const GemmParams& params) {
  return size_of(params.a.dtype) / size_of(params.b.dtype);
}

}  // namespace fulmen::kernels::sm80

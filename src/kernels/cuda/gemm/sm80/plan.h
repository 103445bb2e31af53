// The builds of the GEMM kernel, and how a GEMM is cut for them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/gemm/tiles.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm80 {

/// Operands move in K tiles, which have this many bytes of elements of every row of b.
inline constexpr int kKTileBytes = 128;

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
};

inline constexpr GemmTile kGemmTiles[] = {{128, 256, 2, 4, 1, 1800},
                                          {128, 128, 2, 4, 1, 1100},
                                          {64, 128, 1, 4, 2, 640},
                                          {16, 64, 1, 4, 4, 0}};
/// The first has no registers left for dequantising or for scaled sums. The last is for few rows.
inline constexpr int kLargestTile = 0;
inline constexpr int kSmallMTile = 3;

/// The two larger tiles' rings have just so many stages, since choosing a wait would cost their
/// loops time.
inline constexpr int kUsualStages = 3;
inline constexpr int kFirstFlexibleTile = 2;

struct GemmPlan {
  int tile = 0;  ///< In kGemmTiles.
  int tiles = 0;
  int k_tiles = 0;
  int splits = 1;  ///< Parts of the sum, each with a block of its own.
  int stages = 0;
  int shared_bytes = 0;

  /// Every block's sums, when the sum is split.
  [[nodiscard]] std::size_t workspace_bytes() const {
    return splits == 1 ? 0 : sizeof(float) * tiles * splits * kGemmTiles[tile].sum_count();
  }
};

/// For operands that the tensor cores can read in place.
GemmPlan plan_gemm(const GemmParams& params, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm80

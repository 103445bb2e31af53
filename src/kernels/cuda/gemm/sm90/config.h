// The builds of the GEMM kernels, and which one a GEMM gets.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cuda/gemm/tiles.h"
#include "kernels/params/weight_gemm.h"

namespace fulmen::kernels::sm90 {

using cuda::column_tiles;
using cuda::lies_in_runs;
using cuda::TileOrder;

/// Operands move in K tiles: 64 rows by 128 bytes of elements, or the transpose of that.
inline constexpr int kPanelRows = 64;
inline constexpr int kKTileBytes = 128;

/// Hopper sums FP8 products with about 14 bits, which drifts over a long sum. So they are added to
/// fp32 sums after this many K tiles, or after each when it has scales of its own.
inline constexpr int kFp8Span = 2;

/// A tile of the result has 64 rows for each consumer warpgroup.
struct GemmTile {
  int groups = 0;
  int columns = 0;
  /// What a K tile of elements costs, in cycles. Smaller tiles wait for L2 rather than the tensor
  /// cores.
  int cycles = 0;

  [[nodiscard]] constexpr int rows() const { return groups * kPanelRows; }
  [[nodiscard]] constexpr int stages() const {
    return 192 * 1024 / kKTileBytes / (rows() + columns);
  }
};

inline constexpr GemmTile kGemmTiles[] = {{2, 256, 1024}, {2, 128, 580}, {1, 128, 400}};

/// The row of b at which a tile's K tile starts. With kSwiglu the second half of the K tiles are
/// what the gates in the first half multiply.
FULMEN_HOST_DEVICE int panel_row(const GemmParams& params, int tile, int panel, int panels) {
  if (params.activation != Activation::kSwiglu) return (tile * panels + panel) * kPanelRows;
  const int gates = panels / 2;
  return (tile * gates + panel % gates) * kPanelRows + panel / gates * (params.n / 2);
}

inline int k_tile_count(const GemmParams& params) {
  return ceil_div(params.k, kKTileBytes / size_of(params.b.dtype));
}

/// The index of the tile that finishes first, among the first `choices` of kGemmTiles.
inline int best_tile(const GemmParams& params, int multiprocessors,
                     std::size_t choices = std::size(kGemmTiles)) {
  constexpr int kEpilogueKTiles = 2;
  int best = 0;
  std::int64_t least = INT64_MAX;
  for (int index = 0; const GemmTile& tile : std::span(kGemmTiles, choices)) {
    const int rounds =
        ceil_div(TileOrder(params, tile.rows(), tile.columns).count(), multiprocessors);
    const std::int64_t cost =
        std::int64_t{rounds} * (k_tile_count(params) + kEpilogueKTiles) * tile.cycles;
    if (cost < least) {
      least = cost;
      best = index;
    }
    ++index;
  }
  return best;
}

/// Whether the tensor cores set a grouped GEMM's pace, rather than reading its weights.
inline bool has_large_groups(const WeightGemmParams& params) {
  constexpr int kLeastRows = 512;
  return params.m / params.groups >= kLeastRows;
}

/// The kernel for few rows takes so many rows of b, and up to so many of a.
inline constexpr int kSmallMWeights = 2 * kPanelRows;
inline constexpr int kDecodeRows = 128;
inline constexpr int kLargestCluster = 8;

/// With 16-bit operands and a long sum it takes up to twice as many. Tiles small enough to fill the
/// GPU would then wait for L2, where this kernel cuts the sum instead.
inline bool small_m_takes_more_rows(const GemmParams& params) {
  constexpr int kLeastKTiles = 32;
  return size_of(params.b.dtype) == 2 && params.m <= 2 * kDecodeRows && params.batch == 1 &&
         k_tile_count(params) >= kLeastKTiles;
}

/// Into how many parts that kernel cuts the sum, to make up to `blocks` blocks.
inline int k_splits(const GemmParams& params, int tiles, int blocks) {
  constexpr int kLeastKTiles = 2;
  return clamped(min(blocks / tiles, k_tile_count(params) / kLeastKTiles), 1, kLargestCluster);
}

/// Clusters can't fill every multiprocessor.
inline int clustered_blocks(int multiprocessors) { return multiprocessors * 7 / 8; }

/// With `batch_invariant`, both kernels cut a sum of 16-bit operands as it is cut for a single row,
/// and no other sum. The large-M kernel then adds up the parts by itself.
inline int fixed_splits(const GemmParams& params, int multiprocessors) {
  if (size_of(params.b.dtype) != 2) return 1;
  return k_splits(params, column_tiles(params, kSmallMWeights), clustered_blocks(multiprocessors));
}

/// The K tiles of one part.
FULMEN_HOST_DEVICE Range split_k_tiles(int k_tiles, int split, Divisor splits) {
  return {split * k_tiles / splits, (split + 1) * k_tiles / splits};
}

/// b as TMA sees it: with a matrix for each group, and 4-bit elements counted in bytes.
inline GemmParams as_stored(const WeightGemmParams& params) {
  GemmParams stored = params;
  stored.batch *= params.groups;
  if (params.has_4_bits()) stored.k /= 2;
  return stored;
}

}  // namespace fulmen::kernels::sm90

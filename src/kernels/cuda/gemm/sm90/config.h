// The builds of the matrix-product kernels, and which one a product gets.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cuda/gemm/tiles.h"
#include "kernels/params/weight_gemm.h"

namespace fulmen::kernels::sm90 {

using cuda::column_tiles;
using cuda::lies_in_runs;
using cuda::TileOrder;

/// Factors move in slabs: 64 rows by 128 bytes of terms, or the transpose of that.
inline constexpr int kKTileRows = 64;
inline constexpr int kKTileBytes = 128;

/// Hopper sums FP8 products with about 14 bits, which drifts over a long sum. So they are added to
/// fp32 sums after this many slabs, or after each when it has scales of its own.
inline constexpr int kFp8Span = 2;

/// A tile of the result has 64 rows for each consumer warpgroup.
struct GemmTile {
  int groups = 0;
  int columns = 0;
  /// What a slab of terms costs, in cycles. Smaller tiles wait for L2 rather than the tensor cores.
  int cycles = 0;

  [[nodiscard]] constexpr int rows() const { return groups * kKTileRows; }
  [[nodiscard]] constexpr int stages() const {
    return 192 * 1024 / kKTileBytes / (rows() + columns);
  }
};

inline constexpr GemmTile kGemmTiles[] = {{2, 256, 1024}, {2, 128, 580}, {1, 128, 400}};

/// The row of b at which a tile's slab starts. With kSwiglu the second half of the slabs are what
/// the gates in the first half multiply.
FULMEN_HOST_DEVICE int slab_row(const GemmParams& params, int tile, int slab, int slabs) {
  if (params.activation != Activation::kSwiglu) return (tile * slabs + slab) * kKTileRows;
  const int gates = slabs / 2;
  return (tile * gates + slab % gates) * kKTileRows + slab / gates * (params.n / 2);
}

inline int depth_slabs(const GemmParams& params) {
  return ceil_div(params.k, kKTileBytes / size_of(params.b.dtype));
}

/// The index of the tile that finishes first, among the first `choices` of kGemmTiles.
inline int best_tile(const GemmParams& params, int multiprocessors,
                     std::size_t choices = std::size(kGemmTiles)) {
  constexpr int kStoringSlabs = 2;
  int best = 0;
  std::int64_t least = INT64_MAX;
  for (int index = 0; const GemmTile& tile : std::span(kGemmTiles, choices)) {
    const int rounds =
        ceil_div(TileOrder(params, tile.rows(), tile.columns).count(), multiprocessors);
    const std::int64_t cost =
        std::int64_t{rounds} * (depth_slabs(params) + kStoringSlabs) * tile.cycles;
    if (cost < least) {
      least = cost;
      best = index;
    }
    ++index;
  }
  return best;
}

/// Whether the tensor cores set a grouped product's pace, rather than reading its weights.
inline bool has_large_groups(const WeightGemmParams& params) {
  constexpr int kLeastRows = 512;
  return params.m / params.groups >= kLeastRows;
}

/// The kernel for few rows takes so many rows of b, and up to so many of a.
inline constexpr int kStreamedRows = 2 * kKTileRows;
inline constexpr int kDecodeRows = 128;
inline constexpr int kLargestCluster = 8;

/// With 16-bit factors and a long sum it takes up to twice as many. Tiles small enough to fill the
/// GPU would then wait for L2, where this kernel cuts the sum instead.
inline bool streams_more_rows(const GemmParams& params) {
  constexpr int kLeastSlabs = 32;
  return size_of(params.b.dtype) == 2 && params.m <= 2 * kDecodeRows && params.batch == 1 &&
         depth_slabs(params) >= kLeastSlabs;
}

/// Into how many parts that kernel cuts the sum, to make up to `blocks` blocks.
inline int depth_splits(const GemmParams& params, int tiles, int blocks) {
  constexpr int kLeastSlabs = 2;
  return clamped(min(blocks / tiles, depth_slabs(params) / kLeastSlabs), 1, kLargestCluster);
}

/// Clusters can't fill every multiprocessor.
inline int clustered_blocks(int multiprocessors) { return multiprocessors * 7 / 8; }

/// With `batch_invariant`, both kernels cut a sum of 16-bit factors as it is cut for a single row,
/// and no other sum. The tiled kernel then adds up the parts by itself.
inline int fixed_splits(const GemmParams& params, int multiprocessors) {
  if (size_of(params.b.dtype) != 2) return 1;
  return depth_splits(params, column_tiles(params, kStreamedRows),
                      clustered_blocks(multiprocessors));
}

/// The slabs of one part.
FULMEN_HOST_DEVICE Range split_slabs(int slabs, int split, Divisor splits) {
  return {split * slabs / splits, (split + 1) * slabs / splits};
}

/// b as TMA sees it: with a matrix for each group, and 4-bit terms counted in bytes.
inline GemmParams as_stored(const WeightGemmParams& params) {
  GemmParams stored = params;
  stored.batch *= params.groups;
  if (params.has_4_bits()) stored.k /= 2;
  return stored;
}

}  // namespace fulmen::kernels::sm90

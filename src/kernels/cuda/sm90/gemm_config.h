// The builds of the matrix-product kernels, which one a product gets, and the order of its tiles.
#pragma once

#include <cstdint>

#include "kernels/gemm.h"

namespace fulmen::kernels::sm90 {

/// Factors move in slabs: 64 rows by 128 bytes of terms, or the transpose of that.
inline constexpr int kSlabRows = 64;
inline constexpr int kSlabBytes = 128;

/// Hopper sums FP8 products with about 14 bits, which drifts over a long sum. So they are added to
/// fp32 sums after this many slabs, or after each when it has scales of its own.
inline constexpr int kFp8Span = 2;

/// A tile of the result has 64 rows for each consumer warpgroup.
struct GemmTile {
  int groups = 0;
  int columns = 0;
  /// What a slab of terms costs, in cycles. Smaller tiles wait for L2 rather than the tensor cores.
  int cycles = 0;

  [[nodiscard]] constexpr int rows() const { return groups * kSlabRows; }
  [[nodiscard]] constexpr int stages() const {
    return 192 * 1024 / kSlabBytes / (rows() + columns);
  }
};

inline constexpr GemmTile kGemmTiles[] = {{2, 256, 1024}, {2, 128, 580}, {1, 128, 400}};

/// The row of b at which a tile's slab starts. With kSwiglu the second half of the slabs are what
/// the gates in the first half multiply.
FULMEN_HOST_DEVICE int slab_row(const GemmParams& params, int tile, int slab, int slabs) {
  if (params.activation != Activation::kSwiglu) return (tile * slabs + slab) * kSlabRows;
  const int gates = slabs / 2;
  return (tile * gates + slab % gates) * kSlabRows + slab / gates * (params.n / 2);
}

inline int column_tiles(const GemmParams& params, int columns) {
  return ceil_div(params.out_columns(),
                  params.activation == Activation::kSwiglu ? columns / 2 : columns);
}

/// Tiles go across bands of 2,048 rows, so that those running together share most of their factors.
class TileOrder {
 public:
  struct Place {
    int batch, row, column;  ///< In tiles.
  };

  TileOrder(const GemmParams& params, int rows, int columns)
      : down_(ceil_div(params.m, rows)),
        across_(column_tiles(params, columns)),
        band_(lesser(2048 / rows, down_)),
        count_(params.batch * down_ * across_) {}

  [[nodiscard]] FULMEN_HOST_DEVICE int count() const { return count_; }

  [[nodiscard]] FULMEN_HOST_DEVICE Place at(int index) const {
    const int inside = index % (down_ * across_);
    const int band = inside / (band_ * across_);
    const int rest = inside % (band_ * across_);
    const int height = lesser(band_, down_ - band * band_);
    // Every second band runs backwards, to start with the columns that L2 still has.
    const int column = band % 2 == 0 ? rest / height : across_ - 1 - rest / height;
    return {index / (down_ * across_), band * band_ + rest % height, column};
  }

 private:
  int down_, across_, band_, count_;
};

inline int depth_slabs(const GemmParams& params) {
  return ceil_div(params.k, kSlabBytes / size_of(params.b.dtype));
}

/// Two blocks, one above the other, share their loads of b, unless that leaves much undone.
inline int cluster_for(const GemmParams& params, GemmTile tile) {
  const int down = ceil_div(params.m, tile.rows());
  return down % 2 == 0 || down > 32 ? 2 : 1;
}

/// The index in kGemmTiles of the tile that finishes first.
inline int best_tile(const GemmParams& params, int multiprocessors) {
  constexpr int kStoringSlabs = 2;
  int best = 0;
  std::int64_t least = INT64_MAX;
  for (int index = 0; const GemmTile& tile : kGemmTiles) {
    const int cluster = cluster_for(params, tile);
    const int rounds = ceil_div(TileOrder(params, tile.rows() * cluster, tile.columns).count(),
                                multiprocessors / cluster);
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

/// The kernel for few rows takes so many rows of b, and up to so many of a.
inline constexpr int kStreamedRows = 2 * kSlabRows;
inline constexpr int kFewRows = 128;
inline constexpr int kLargestCluster = 8;

/// Into how many parts that kernel cuts the sum: enough for about a block on each multiprocessor.
inline int depth_splits(const GemmParams& params, int tiles, int multiprocessors) {
  constexpr int kLeastSlabs = 2;
  if (params.batch_invariant) return 1;
  return clamped(lesser(multiprocessors * 5 / 4 / tiles, depth_slabs(params) / kLeastSlabs), 1,
                 kLargestCluster);
}

}  // namespace fulmen::kernels::sm90

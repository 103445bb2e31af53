// Finds the tiles of a grouped GEMM from its groups' ends, which the host never reads.
#pragma once

#include <climits>

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cuda {

struct GroupTile {
  int group;   ///< The rows past the last end count as one more.
  Range rows;  ///< Of the result. Empty past the last tile.
  int column;  ///< In tiles.
};

/// Numbers the tiles of all groups in a row, for a whole warp, which reads 32 ends at a time. An
/// end that lies before an earlier one counts as that one.
template <int kRows>
class GroupTiles {
 public:
  FULMEN_DEVICE GroupTiles(const GemmParams& params, int across)
      : params_(params), across_(across) {}

  /// `index` is non-decreasing from one call to the next.
  FULMEN_DEVICE GroupTile at(int index) {
    for (; row_ < params_.m; group_ += 32) {
      const int end = warp_scan(max(params_.end_of(group_ + lane_index()), row_), max<int>);
      const int before = __shfl_up_sync(kWholeWarp, end, 1);
      const int begin = lane_index() == 0 ? row_ : before;
      const int tiles = ceil_div(end - begin, kRows) * across_;
      const int last = tile_ + warp_scan(tiles, plus<int>);
      const int owner = __ffs(static_cast<int>(__ballot_sync(kWholeWarp, index < last))) - 1;
      const auto from = [&](int value) { return __shfl_sync(kWholeWarp, value, owner & 31); };
      if (owner >= 0) {
        return within(group_ + owner, {from(begin), from(end)}, index - from(last - tiles));
      }
      tile_ = from(last);
      row_ = from(end);
    }
    return {};
  }

  /// Of all groups. Nothing may be asked after it.
  FULMEN_DEVICE int count() {
    at(INT_MAX);
    return tile_;
  }

 private:
  /// Tiles go down bands of 2,048 rows, so that those running together share most of their
  /// operands.
  FULMEN_DEVICE GroupTile within(int group, Range rows, int index) const {
    constexpr int kBand = 2048 / kRows;
    const int top = index / across_ / kBand * kBand;
    const int height = min(ceil_div(rows.size(), kRows) - top, kBand);
    const int rest = index - top * across_;
    const int row = rows.begin + (top + rest % height) * kRows;
    return {group, {row, row + min(rows.end - row, kRows)}, rest / height};
  }

  const GemmParams& params_;
  int across_;
  int group_ = 0, row_ = 0, tile_ = 0;  ///< Where the 32 groups at hand start.
};

/// A warp writes zeros to a tile that has `columns` columns of the result.
FULMEN_DEVICE void clear_tile(const GemmParams& params, const GroupTile& tile, int columns) {
  const int end = min((tile.column + 1) * columns, params.out_columns());
#pragma unroll 1
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
#pragma unroll 1
    for (int column = tile.column * columns + lane_index(); column < end; column += 32) {
      store_float(params.out.data, params.out.dtype, params.out.offset(0, row, column), 0);
    }
  }
}

}  // namespace fulmen::kernels::cuda

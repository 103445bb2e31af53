#include "kernels/cuda/gemm/sm90/config.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <vector>

namespace fulmen::kernels::sm90 {
namespace {

constexpr int kMultiprocessors = 132;

GemmParams product(int m, int n, int k) {
  GemmParams params;
  params.m = m;
  params.n = n;
  params.k = k;
  params.a.dtype = params.b.dtype = DType::kBFloat16;
  return params;
}

TEST(TileOrder, VisitsEveryTileOnce) {
  for (const int m : {1, 257, 2048, 2049, 7000}) {
    for (const int n : {1, 256, 1300}) {
      GemmParams params = product(m, n, 64);
      params.batch = 3;
      const TileOrder order(params, 256, 256);
      const int down = ceil_div(m, 256);
      const int across = ceil_div(n, 256);
      std::vector<int> counts(3 * down * across);
      for (int index = 0; index < order.count(); ++index) {
        const TileOrder::Place place = order.at(index);
        ASSERT_TRUE(place.row < down && place.column >= 0 && place.column < across);
        ++counts.at((place.batch * down + place.row) * across + place.column);
      }
      EXPECT_THAT(counts, ::testing::Each(1)) << m << " x " << n;
    }
  }
}

TEST(TileOrder, KeepsTheTilesThatRunTogetherNearASquare) {
  const TileOrder order(product(16384, 16384, 64), 256, 256);
  std::set<int> rows, columns;
  for (int index = 0; index < kMultiprocessors / 2; ++index) {
    rows.insert(order.at(index).row);
    columns.insert(order.at(index).column);
  }
  EXPECT_LE(rows.size() + columns.size(), 17);
}

TEST(GemmConfig, PutsEachGateInATileWithWhatItMultiplies) {
  GemmParams params = product(1, 1000, 64);
  params.activation = Activation::kSwiglu;
  EXPECT_EQ(column_tiles(params, 256), 4);
  for (const int k_tile : {0, 1}) {
    EXPECT_EQ(panel_row(params, 3, k_tile, 4), 384 + 64 * k_tile);
    EXPECT_EQ(panel_row(params, 3, k_tile + 2, 4), 500 + 384 + 64 * k_tile);
  }
}

TEST(GemmConfig, TakesSmallerTilesOnlyToFillTheGpu) {
  EXPECT_EQ(best_tile(product(8192, 8192, 8192), kMultiprocessors), 0);
  EXPECT_EQ(best_tile(product(512, 4096, 4096), kMultiprocessors), 1);
  EXPECT_EQ(best_tile(product(256, 4096, 4096), kMultiprocessors), 2);
}

TEST(GemmConfig, StreamsUpTo256RowsOfALongSum) {
  EXPECT_TRUE(small_m_takes_more_rows(product(256, 4096, 4096)));
  EXPECT_FALSE(small_m_takes_more_rows(product(257, 4096, 4096)));
  EXPECT_FALSE(small_m_takes_more_rows(product(200, 4096, 768)));
}

TEST(GemmConfig, SplitsTheSumOnlyWhereItIsLong) {
  const GemmParams params = product(1, 4096, 4096);
  EXPECT_GT(k_splits(params, 32, kMultiprocessors), 2);
  EXPECT_EQ(k_splits(params, 1, kMultiprocessors), kLargestCluster);
  EXPECT_EQ(k_splits(product(1, 4096, 64), 32, kMultiprocessors), 1);
}

TEST(GemmConfig, FixedSplitsIgnoreTheRowsAndCoverTheSum) {
  const Divisor splits(fixed_splits(product(1, 4096, 4100), kMultiprocessors));
  ASSERT_EQ(splits, 3);
  EXPECT_EQ(fixed_splits(product(5000, 4096, 4100), kMultiprocessors), splits);
  int end = 0;
  for (int split = 0; split < splits; ++split) {
    EXPECT_EQ(split_k_tiles(65, split, splits).begin, end);
    end = split_k_tiles(65, split, splits).end;
  }
  EXPECT_EQ(end, 65);
}

}  // namespace
}  // namespace fulmen::kernels::sm90

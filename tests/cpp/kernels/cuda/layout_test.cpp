#include <gtest/gtest.h>

#include <set>

#include "kernels/cuda/device/fragment_layout.h"
#include "kernels/cuda/device/sm90/tile_layout.h"

namespace fulmen::kernels {
namespace {

using namespace cuda;

TEST(FragmentLayout, AWarpHoldsEveryElementOnce) {
  std::set<std::pair<int, int>> held;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 32; ++i) {
      held.emplace(fragment_row(lane, fragment_half(i)), fragment_column(lane, i));
    }
  }
  EXPECT_EQ(held.size(), 16 * 64);
  EXPECT_EQ(*held.rbegin(), std::pair(15, 63));
}

TEST(FragmentLayout, SlotsBeforeAColumnAreThoseOfLowerColumns) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int column = 0; column <= 256; ++column) {
      for (int i = 0; i < 128; ++i) {
        ASSERT_EQ(fragment_slot(i) < slots_before(lane, column), fragment_column(lane, i) < column);
      }
    }
  }
}

TEST(FragmentLayout, LaneOrderPutsALanesColumnsInFours) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 64; ++i) {
      EXPECT_EQ(lane_order(fragment_column(lane, i)),
                (i / 8 * 4 + lane % 4) * 4 + fragment_slot(i) % 4);
    }
  }
}

TEST(FragmentLayout, LowBitsTakesAnyCount) {
  EXPECT_EQ(low_bits(-40), 0U);
  EXPECT_EQ(low_bits(3), 7U);
  EXPECT_EQ(low_bits(32), ~0U);
  EXPECT_EQ(low_bits(70), ~0U);
}

template <typename Layout>
class TileLayoutTest : public ::testing::Test {};
using Layouts = ::testing::Types<sm90::TileLayout<64, 32>, sm90::TileLayout<128, 96>,
                                 sm90::TileLayout<80, 256>, sm90::TileLayout<16, 48>>;
TYPED_TEST_SUITE(TileLayoutTest, Layouts);

TYPED_TEST(TileLayoutTest, FillsItsBytesExactly) {
  std::set<int> offsets;
  for (int row = 0; row < TypeParam::kRows; ++row) {
    for (int column = 0; column < TypeParam::kColumns; ++column) {
      offsets.insert(TypeParam::offset(row, column));
    }
  }
  EXPECT_EQ(2 * offsets.size(), TypeParam::kBytes);
  EXPECT_EQ(*offsets.rbegin(), TypeParam::kBytes - 2);
}

TYPED_TEST(TileLayoutTest, EightRowsOfAChunkShareNoBank) {
  for (int first = 0; first < TypeParam::kRows; first += 8) {
    for (int column = 0; column < TypeParam::kColumns; column += 8) {
      std::set<int> banks;
      for (int row = first; row < first + 8; ++row) {
        banks.insert(TypeParam::offset(row, column) % 128 / 16);
      }
      ASSERT_EQ(banks.size(), 8) << "rows from " << first << ", column " << column;
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels

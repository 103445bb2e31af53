#include "kernels/cuda/paged/decode/short_split.h"

#include <gmock/gmock.h>

namespace fulmen::kernels::cuda {
namespace {

using testing::FieldsAre;

constexpr int kMultiprocessors = 132;

TEST(ShortSplit, ClustersLittleWorkSpreadsMoreAndLeavesMuchToTheSchedule) {
  EXPECT_THAT(short_split(4, 8, kMultiprocessors), FieldsAre(4, true, 1));
  EXPECT_THAT(short_split(128, 8, kMultiprocessors), FieldsAre(32, false, 1));
  EXPECT_THAT(short_split(4, 200, kMultiprocessors), FieldsAre(1, true, 1));
  EXPECT_THAT(short_split(8, 8, kMultiprocessors, true, 4), FieldsAre(4, true, 4));
  EXPECT_EQ(short_split(2048, 8, kMultiprocessors).parts, 0);
  EXPECT_EQ(short_split(1, 2048, kMultiprocessors).parts, 0);
}

TEST(ShortSplit, EveryCutCanBeFoldedAndRunsAllAtOnce) {
  for (int steps = 1; steps < 300; ++steps) {
    for (int heads = 1; heads < 300; ++heads) {
      const auto [parts, clustered, tiles] = short_split(steps, heads, kMultiprocessors);
      if (parts == 0) continue;
      ASSERT_LE(parts * heads, kDecodeBlocks * kMultiprocessors);
      ASSERT_LE(parts, clustered ? 8 : 32);
      ASSERT_TRUE(clustered ? std::has_single_bit(static_cast<unsigned>(parts)) : parts > 1);
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::cuda

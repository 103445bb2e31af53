#include "kernels/pages.h"

#include <gtest/gtest.h>

#include <array>
#include <climits>

namespace fulmen::kernels {
namespace {

constexpr std::array kAnyValues{INT_MIN, -1, 0, 1, 5, 12, 13, INT_MAX};

/// Two sequences, each with three entries for pages of 4 in a pool of 5.
class Pages : public testing::Test {
 protected:
  std::array<int, 6> entries{4, 0, 2, -1, 5, 3};
  std::array<int, 2> lengths{9, 2};
  std::array<int, 3> offsets{1, 4, 5};
  PageTable table{entries.data(), 3, 1, {lengths.data()}, 5, 4, 12};
};

TEST_F(Pages, BadPageNumbersAreReadInsideThePoolAndNeverWritten) {
  EXPECT_EQ(slot_to_read(table, 0, 9).page, 2);
  EXPECT_EQ(slot_to_write(table, 0, 9).row, 1);
  EXPECT_EQ(slot_to_read(table, 1, 0).page, 0);
  EXPECT_EQ(slot_to_read(table, 1, 4).page, 4);
  for (const int position : {INT_MIN, -1, 0, 7, 12, INT_MAX}) {
    EXPECT_FALSE(slot_to_write(table, 1, position).exists()) << position;
  }
}

TEST_F(Pages, SequencesStayInsideTheTableWhateverTheLengthsAndOffsets) {
  AttentionProblem problem;
  problem.batch = 2;
  problem.q_rows = 6;
  problem.cu_seqlens_q.data = offsets.data();
  for (const int length : kAnyValues) {
    for (const int offset : kAnyValues) {
      lengths[0] = length;
      offsets[1] = offset;
      for (int i = 0; i < sequence_count(problem); ++i) {
        const Sequence s = paged_sequence_at(problem, table, i);
        const Range keys = s.keys_seen_by_any({0, s.q_len});
        EXPECT_TRUE(s.q_start >= 0 && s.q_start + s.q_len <= 6);
        EXPECT_TRUE(keys.begin >= 0 && keys.end <= (i < 2 ? 12 : 0));
      }
    }
  }
}

TEST_F(Pages, NewTokensAreTheLastOfTheirSequence) {
  AppendParams params;
  params.shape = {1, 6, 1, 1};
  params.sequences = 2;
  params.cu_seqlens.data = offsets.data();
  params.cache.table = table;
  const std::array positions{-1, 6, 7, 8, 1, -1};
  for (int row = 0; row < 6; ++row)
    EXPECT_EQ(new_token_at(params, 0, row).position, positions[row]);
  EXPECT_EQ(new_token_at(params, 0, 4).sequence, 1);
  lengths[1] = INT_MIN;
  EXPECT_LT(new_token_at(params, 0, 4).position, 0);
}

}  // namespace
}  // namespace fulmen::kernels

#include "kernels/sequence.h"

#include <gtest/gtest.h>

#include <array>
#include <climits>
#include <optional>
#include <vector>

namespace fulmen::kernels {
namespace {

constexpr int kLongest = 5;

std::vector<int> members(Range range) {
  std::vector<int> found;
  for (int i = range.begin; i < range.end; ++i) found.push_back(i);
  return found;
}

/// The indices below `count` that are `related` to any, and to all, of `others`.
struct Relatives {
  std::vector<int> of_any, of_all;

  template <typename Related>
  Relatives(int count, Range others, Related related) {
    for (int index = 0; index < count; ++index) {
      int hits = 0;
      for (int other = others.begin; other < others.end; ++other) hits += related(index, other);
      if (hits > 0) of_any.push_back(index);
      if (hits == others.size()) of_all.push_back(index);
    }
  }
};

std::vector<Range> ranges_within(int length) {
  std::vector<Range> ranges;
  for (int begin = 0; begin < length; ++begin) {
    for (int end = begin + 1; end <= length; ++end) ranges.push_back({begin, end});
  }
  return ranges;
}

void expect_ranges_match_the_definition(const AttentionProblem& problem) {
  const std::int64_t offset =
      problem.has_q_offset ? problem.q_offset : problem.k_rows - problem.q_rows;
  const auto sees = [&](int query, int key) {
    return query + offset - problem.window_left <= key &&
           key <= query + offset + problem.window_right;
  };
  const Sequence sequence = sequence_at(problem, 0);
  for (const Range queries : ranges_within(problem.q_rows)) {
    const Relatives keys(problem.k_rows, queries, [&](int j, int i) { return sees(i, j); });
    ASSERT_EQ(members(sequence.keys_seen_by_any(queries)), keys.of_any);
    ASSERT_EQ(members(sequence.keys_seen_by_all(queries)), keys.of_all);
  }
  for (const Range keys : ranges_within(problem.k_rows)) {
    const Relatives queries(problem.q_rows, keys, sees);
    ASSERT_EQ(members(sequence.queries_seeing_any(keys)), queries.of_any);
    ASSERT_EQ(members(sequence.queries_seeing_all(keys)), queries.of_all);
  }
}

TEST(Sequence, RangesMatchTheDefinitionForEverySmallProblem) {
  const std::array<std::int64_t, 6> bounds{0, 1, 2, 4, 9, kUnbounded};
  std::vector<std::optional<std::int64_t>> offsets{std::nullopt, -kUnbounded, kUnbounded};
  for (int offset = -7; offset <= 7; ++offset) offsets.emplace_back(offset);

  AttentionProblem problem;
  problem.batch = 1;
  for (problem.q_rows = 0; problem.q_rows <= kLongest; ++problem.q_rows) {
    for (problem.k_rows = 0; problem.k_rows <= kLongest; ++problem.k_rows) {
      for (const auto& offset : offsets) {
        problem.has_q_offset = offset.has_value();
        problem.q_offset = offset.value_or(0);
        for (const std::int64_t left : bounds) {
          for (const std::int64_t right : bounds) {
            problem.window_left = left;
            problem.window_right = right;
            ASSERT_NO_FATAL_FAILURE(expect_ranges_match_the_definition(problem))
                << "Sq " << problem.q_rows << ", Sk " << problem.k_rows << ", offset "
                << testing::PrintToString(offset) << ", window " << left << ", " << right;
          }
        }
      }
    }
  }
}

TEST(Sequence, TheLongestSequencesDoNotOverflow) {
  AttentionProblem problem;
  problem.batch = 1;
  problem.q_rows = problem.k_rows = kMaxExtent;
  const Sequence sequence = sequence_at(problem, 0);
  const Range all{0, kMaxExtent};
  EXPECT_EQ(sequence.keys_seen_by_any(all).size(), kMaxExtent);
  EXPECT_EQ(sequence.keys_seen_by_all(all).size(), kMaxExtent);
  EXPECT_EQ(sequence.queries_seeing_any(all).size(), kMaxExtent);
  EXPECT_EQ(sequence.queries_seeing_all(all).size(), kMaxExtent);
}

TEST(Sequence, EachSequenceTakesItsOwnQueryOffset) {
  const std::array<std::int32_t, 6> offsets{2, 0, INT_MIN, 0, INT_MAX, 0};
  AttentionProblem problem;
  problem.batch = 3;
  problem.q_rows = problem.k_rows = 8;
  problem.q_offsets = {offsets.data(), 2};
  problem.window_right = 0;
  EXPECT_EQ(sequence_at(problem, 0).keys_seen_by_any({0, 1}).size(), 3);
  EXPECT_EQ(sequence_at(problem, 1).keys_seen_by_any({0, 8}).size(), 0);
  EXPECT_EQ(sequence_at(problem, 2).keys_seen_by_all({0, 8}).size(), 8);
}

/// Every list of three offsets from a set that has bad values too.
std::vector<std::array<std::int32_t, 3>> all_offsets() {
  const std::array values{INT_MIN, -1, 0, 1, 3, kLongest, kLongest + 1, INT_MAX};
  std::vector<std::array<std::int32_t, 3>> lists;
  for (const int a : values) {
    for (const int b : values) {
      for (const int c : values) lists.push_back({a, b, c});
    }
  }
  return lists;
}

AttentionProblem packed_problem(const std::array<std::int32_t, 3>& offsets) {
  AttentionProblem problem;
  problem.batch = 2;
  problem.q_rows = kLongest;
  problem.k_rows = kLongest + 1;
  problem.cu_seqlens_q = problem.cu_seqlens_k = {offsets.data(), 1};
  return problem;
}

TEST(PackedSequences, StayInBoundsWhateverTheOffsetsHold) {
  for (const auto& offsets : all_offsets()) {
    const AttentionProblem problem = packed_problem(offsets);
    for (int index = 0; index < sequence_count(problem); ++index) {
      const Sequence s = sequence_at(problem, index);
      ASSERT_TRUE(s.batch == 0 && s.q_start >= 0 && s.q_len >= 0 && s.k_start >= 0 && s.k_len >= 0);
      ASSERT_LE(s.q_start + s.q_len, problem.q_rows);
      ASSERT_LE(s.k_start + s.k_len, problem.k_rows);
    }
  }
}

TEST(PackedSequences, WithTheSpareRowsCoverEachRowOnce) {
  for (const auto& offsets : all_offsets()) {
    if (offsets[0] > offsets[1] || offsets[1] > offsets[2]) continue;
    const AttentionProblem problem = packed_problem(offsets);
    std::vector<int> queries(problem.q_rows);
    std::vector<int> keys(problem.k_rows);
    for (int index = 0; index < sequence_count(problem); ++index) {
      const Sequence s = sequence_at(problem, index);
      for (int i = 0; i < s.q_len; ++i) ++queries[s.q_start + i];
      for (int j = 0; j < s.k_len; ++j) ++keys[s.k_start + j];
    }
    ASSERT_EQ(queries, std::vector<int>(problem.q_rows, 1));
    ASSERT_EQ(keys, std::vector<int>(problem.k_rows, 1));
  }
}

TEST(PackedSequences, SpareRowsSeeNothing) {
  for (const auto& offsets : all_offsets()) {
    const AttentionProblem problem = packed_problem(offsets);
    for (int index = problem.batch; index < sequence_count(problem); ++index) {
      const Sequence s = sequence_at(problem, index);
      ASSERT_TRUE(s.keys_seen_by_any({0, s.q_len}).empty());
      ASSERT_TRUE(s.queries_seeing_any({0, s.k_len}).empty());
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels

// Every query that sees a key must meet it in exactly one step of one tile.
#include <gtest/gtest.h>

#include <random>
#include <tuple>
#include <vector>

#include "kernels/cuda/attention/sm90/key_tiles.h"
#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/cuda/attention/tile_grid.h"

namespace fulmen::kernels::sm90 {
namespace {

using cuda::PaddedRows;

int pick(std::mt19937& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}

AttentionProblem random_problem(std::mt19937& random) {
  AttentionProblem problem;
  problem.batch = pick(random, 1, 2);
  problem.q_rows = pick(random, 1, 420);
  problem.k_rows = pick(random, 1, 420);
  problem.kv_heads = pick(random, 1, 2);
  problem.heads = 2 * problem.kv_heads;
  problem.head_dim = 64;
  problem.has_q_offset = pick(random, 0, 2) == 0;
  problem.q_offset = pick(random, -300, 500);
  if (pick(random, 0, 1) == 0) problem.window_left = pick(random, 0, 200);
  if (pick(random, 0, 2) > 0) problem.window_right = pick(random, 0, 1) * pick(random, 0, 200);
  return problem;
}

/// Counts, for each batch, head, query and key, the steps that hold both.
class Meetings {
 public:
  explicit Meetings(const AttentionProblem& problem)
      : problem_(problem),
        counts_(problem.batch * problem.heads * problem.q_rows * problem.k_rows) {}

  void add(int batch, int head, Range queries, Range keys) {
    for (int i = max(queries.begin, 0); i < min(queries.end, problem_.q_rows); ++i) {
      for (int j = keys.begin; j < min(keys.end, problem_.k_rows); ++j) {
        ++counts_.at(((batch * problem_.heads + head) * problem_.q_rows + i) * problem_.k_rows + j);
      }
    }
  }

  [[nodiscard]] bool visible_pairs_met_once() const {
    const Sequence sequence = sequence_at(problem_, 0);
    for (int at = 0; at < std::ssize(counts_); ++at) {
      const int distance = at % problem_.k_rows - at / problem_.k_rows % problem_.q_rows;
      if (sequence.low <= distance && distance <= sequence.high && counts_[at] != 1) return false;
    }
    return true;
  }

 private:
  AttentionProblem problem_;
  std::vector<char> counts_;
};

TEST(QueryTiles, MeetEveryVisibleKeyOnceAndWriteEveryRowOnce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 150; ++trial) {
    const AttentionProblem problem = random_problem(random);
    const TileShape shape{pick(random, 2, 3) * kGroupRows, pick(random, 4, 8) * 16};
    const DenseQueryTiles tiles(problem, shape, static_cast<Pairing>(trial % 3), 6);
    Meetings meetings(problem);
    int rows = 0;
    for (int block = 0; block < tiles.blocks(); ++block) {
      for (int step = 0; tiles.at(block, step).blocks > 0; ++step) {
        const QueryTile tile = tiles.at(block, step);
        const int first_key = tile.key - (tile.blocks - 1) * shape.keys;
        ASSERT_GE(first_key, 0);
        meetings.add(tile.sequence.batch, tile.head, {tile.row, tile.row + shape.rows},
                     {first_key, tile.key + shape.keys});
        rows += Range{max(tile.row, 0), min(tile.row + shape.rows, problem.q_rows)}.size();

        // The blocks of a cluster must agree on every load.
        const QueryTile twin = tiles.at(block ^ (tiles.cluster() - 1), step);
        ASSERT_EQ(std::tuple(twin.sequence.batch, twin.head / 2, twin.key, twin.blocks),
                  std::tuple(tile.sequence.batch, tile.head / 2, tile.key, tile.blocks));
      }
    }
    ASSERT_TRUE(meetings.visible_pairs_met_once()) << "trial " << trial;
    ASSERT_EQ(rows, problem.batch * problem.heads * problem.q_rows) << "trial " << trial;
  }
}

TEST(KeyTiles, MeetEveryQueryThatSeesThemOnce) {
  constexpr int kWorkers = 5;
  std::mt19937 random(2);
  for (int trial = 0; trial < 150; ++trial) {
    const AttentionProblem problem = random_problem(random);
    const PaddedRows rows(problem, pick(random, 2, 4) * 32);
    const int keys = pick(random, 1, 2) * 64;
    const int splits = pick(random, 1, 4);
    const KeyTiles tiles(problem, rows, keys, splits);
    const cuda::StaticSchedule schedule = tiles.dense_schedule(kWorkers);
    Meetings meetings(problem);
    int count = 0;
    for (int worker = 0; worker < kWorkers; ++worker) {
      for (int step = 0; schedule.at(worker, step).exists(); ++step, ++count) {
        const KeyTile tile = tiles.dense(schedule.at(worker, step));
        ASSERT_GT(tile.steps.left, 0);
        for (QuerySteps steps = tile.steps; steps.left > 0; steps.advance()) {
          const int row = steps.block * rows.block_rows();
          const int scratch = tile.scratch_block + steps.block;
          if (tile.idle) {
            ASSERT_GE(row, problem.q_rows);
            ASSERT_EQ(scratch, rows.idle_block());
            continue;
          }
          ASSERT_EQ(steps.head / 2, tile.kv_head);
          ASSERT_EQ(rows.find(problem, scratch).row, row);
          meetings.add(tile.sequence.batch, steps.head, {row, row + rows.block_rows()},
                       {tile.key, tile.key + keys});
        }
      }
    }
    ASSERT_TRUE(meetings.visible_pairs_met_once()) << "trial " << trial;
    ASSERT_EQ(count, problem.batch * problem.kv_heads * splits * ceil_div(problem.k_rows, keys));
  }
}

template <bool kKeys>
void expect_grid_covers(const AttentionProblem& problem, cuda::StepCut cut) {
  const cuda::TileGrid grid(problem, cut);
  Meetings meetings(problem);
  for (int block = 0; block < grid.size(); ++block) {
    const cuda::GridTile tile = grid.at<kKeys>(block);
    const Range held{tile.row, tile.row + cut.tile.rows};
    for (cuda::TileSteps steps = tile.steps; steps.left > 0; steps.advance()) {
      const Range met{steps.first, steps.first + cut.step};
      ASSERT_EQ(steps.head / 2, tile.kv_head);
      ASSERT_EQ(steps.first % DropoutStream::kSquare, 0);
      meetings.add(tile.index, steps.head, kKeys ? met : held, kKeys ? held : met);
    }
  }
  ASSERT_TRUE(meetings.visible_pairs_met_once());
}

TEST(TileGrid, MeetsEveryVisiblePairOnceFromEitherSide) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(trial);
    const AttentionProblem problem = random_problem(random);
    const int rows = pick(random, 1, 4) * 32;
    const int step = pick(random, 1, 3) * 32;
    expect_grid_covers<false>(problem, {{cuda::Cut::Along::kQueries, rows}, step});
    expect_grid_covers<true>(problem, {{cuda::Cut::Along::kKeys, rows}, step, pick(random, 1, 4)});
  }
}

TEST(TileSteps, FollowAList) {
  using enum cuda::StepMask;
  const std::vector<cuda::MaskStep> list{cuda::MaskStep::of(128, 0, 32, kNone),
                                         cuda::MaskStep::of(0, 1, 0, kDense),
                                         cuda::MaskStep::of(64, 1, 0, kBits)};
  std::vector<std::tuple<int, int, int, cuda::StepMask>> seen;
  for (auto steps = cuda::TileSteps::of({list.data(), 3}, 6); steps.left > 0; steps.advance()) {
    seen.emplace_back(steps.first, steps.head, steps.run, steps.mask);
  }
  EXPECT_EQ(seen, (decltype(seen){{128, 6, 32, kNone}, {0, 7, 0, kDense}, {64, 7, 0, kBits}}));
  EXPECT_EQ(cuda::TileSteps::of({list.data(), 0}, 6).left, 0);
}

AttentionProblem packed_problem(const std::vector<std::int32_t>& offsets, int rows) {
  AttentionProblem problem;
  problem.batch = static_cast<int>(offsets.size()) - 1;
  problem.q_rows = problem.k_rows = rows;
  problem.cu_seqlens_q = problem.cu_seqlens_k = {offsets.data()};
  return problem;
}

TEST(PaddedRows, GivesEveryPackedBlockItsOwnPlaceAndFindsItAgain) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::int32_t> offsets{pick(random, 0, 1) * pick(random, 0, 200)};
    for (int i = pick(random, 0, 8); i > 0; --i) {
      offsets.push_back(offsets.back() + pick(random, 0, 4) * pick(random, 0, 64));
    }
    const AttentionProblem problem = packed_problem(offsets, offsets.back() + pick(random, 1, 99));
    const PaddedRows rows(problem, 64);
    for (int index = 0; index < sequence_count(problem); ++index) {
      const Sequence sequence = sequence_at(problem, index);
      for (int row = 0; row < sequence.q_len; row += 64) {
        const int block = rows.first_block(problem, sequence, index) + row / 64;
        ASSERT_LT(block, rows.idle_block());
        const PaddedRows::Place place = rows.find(problem, block);
        ASSERT_EQ(std::tuple(place.sequence.q_start, place.sequence.q_len, place.row),
                  std::tuple(sequence.q_start, sequence.q_len, row));
      }
    }
  }
}

TEST(PaddedRows, StaysInBoundsWhateverTheOffsets) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::int32_t> offsets(pick(random, 1, 9));
    for (std::int32_t& offset : offsets) offset = pick(random, -200, 900);
    const AttentionProblem problem = packed_problem(offsets, 500);
    const PaddedRows rows(problem, 64);
    for (int index = 0; index < sequence_count(problem); ++index) {
      const Sequence sequence = sequence_at(problem, index);
      ASSERT_LE(rows.first_block(problem, sequence, index) + ceil_div(sequence.q_len, 64),
                rows.blocks());
    }
    for (int block = 0; block < rows.blocks(); ++block) {
      const PaddedRows::Place place = rows.find(problem, block);
      ASSERT_GE(place.row, 0);
      ASSERT_LE(place.sequence.q_start + place.sequence.q_len, 500);
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::sm90

#include "kernels/cuda/attention/tile_scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace fulmen::kernels::cuda {
namespace {

using ::testing::Each;

/// Calls visit(worker, work) for everything that the schedule hands out.
template <typename Visit>
void deal(const StaticSchedule& schedule, int workers, const Visit& visit) {
  for (int worker = 0; worker < workers; ++worker) {
    for (int step = 0; schedule.at(worker, step).exists(); ++step) {
      visit(worker, schedule.at(worker, step));
    }
  }
}

TEST(StaticSchedule, HandsOutEveryTileOnce) {
  for (const bool sloped : {false, true}) {
    for (const int workers : {1, 2, 7, 66, 132}) {
      for (const int heads : {1, 2, 3, 4, 5, 16, 33, 256, 511}) {
        for (const int tiles : {1, 2, 3, 8, 27, 128, 301}) {
          std::vector<int> counts(heads * tiles);
          deal({heads, tiles, workers, sloped, 0}, workers, [&](int, Work work) {
            ASSERT_TRUE(work.head < heads && work.tile >= 0 && work.tile < tiles);
            ++counts[work.head * tiles + work.tile];
          });
          ASSERT_THAT(counts, Each(1)) << heads << " x " << tiles << " on " << workers;
        }
      }
    }
  }
}

TEST(StaticSchedule, KeepsCausalWorkWithinAQuarterTileOfEven) {
  constexpr int kWorkers = 132;
  for (int heads = 4; heads <= 300; heads += 7) {
    for (const int tiles : {8, 27, 64, 128}) {
      if (heads * tiles < 3 * kWorkers) continue;
      std::vector<int> costs(kWorkers);
      deal({heads, tiles, kWorkers, true, heads}, kWorkers,
           [&](int worker, Work work) { costs[worker] += work.tile + 1; });
      const double even = heads * tiles * (tiles + 1) / 2.0 / kWorkers;
      EXPECT_LE(*std::ranges::max_element(costs), even + tiles / 4.0 + 1)
          << heads << " x " << tiles;
    }
  }
}

TEST(StaticSchedule, GivesAShortHeadItsTilesAtOneTimeWhenL2CannotKeepIt) {
  constexpr int kHeads = 256, kWorkers = 132;
  const StaticSchedule schedule(kHeads, 4, kWorkers, true, 48);
  std::vector<int> steps(kHeads, -1);
  for (int worker = 0; worker < kWorkers; ++worker) {
    for (int step = 0; schedule.at(worker, step).exists(); ++step) {
      int& first = steps[schedule.at(worker, step).head];
      if (first < 0) first = step;
      EXPECT_EQ(step, first);
    }
  }
}

TEST(PlannedWork, CoversEveryTileOnceWithTheDearestOfASectionFirst) {
  for (const int heads : {1, 6, 32}) {
    for (const int section : {1, 4, 32}) {
      constexpr int kTiles = 5;
      std::vector<int> counts(heads * kTiles);
      Work previous{0, kTiles};
      for (int index = 0; index < heads * kTiles; ++index) {
        const Work work = planned_work(index, kTiles, heads, std::min(section, heads));
        ++counts.at(work.head * kTiles + work.tile);
        if (work.head / section == previous.head / section) {
          EXPECT_LE(work.tile, previous.tile);
        }
        previous = work;
      }
      EXPECT_THAT(counts, Each(1));
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::cuda

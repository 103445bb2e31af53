#include "kernels/cuda/paged/split_kv.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

namespace fulmen::kernels::cuda {
namespace {

constexpr int kKeyShift = 7;

struct Batch {
  std::vector<std::int32_t> offsets{0}, lengths;
  PagedAttentionParams params;

  Batch(int group, int kv_heads) {
    params.problem.heads = group * kv_heads;
    params.problem.kv_heads = kv_heads;
    params.problem.head_dim = 128;
    params.problem.window_right = 0;
    params.cache.table.capacity = 1 << 17;
  }

  void add(int queries, int length) {
    offsets.push_back(offsets.back() + queries);
    lengths.push_back(length);
    params.problem.batch = static_cast<int>(lengths.size());
    params.problem.q_rows = offsets.back();
    params.problem.cu_seqlens_q = {offsets.data()};
    params.cache.table.lengths = {lengths.data()};
  }
};

/// All the workers' work items. They take turns, as they would at the counter.
struct Schedule {
  std::vector<MergeTask> tasks;
  std::vector<std::vector<WorkItem>> items;

  explicit Schedule(const PagedPlan& plan)
      : tasks(plan.task_count(), {{}, 0, -1}), items(plan.workers) {
    std::vector<SplitKvScheduler> schedulers(plan.workers);
    PagedWork total{};
    for (int run = 0; run < SplitKvScheduler::kRuns; ++run) {
      total = total.plus(SplitKvScheduler::work_of_run(plan, run));
      for (SplitKvScheduler& scheduler : schedulers) scheduler.set_total(run, total);
    }
    std::set<int> busy;
    for (int worker = 0; worker < plan.workers; ++worker) {
      schedulers[worker].start(plan, worker);
      busy.insert(worker);
    }
    for (int counter = 0; !busy.empty();) {
      std::erase_if(busy, [&](int worker) {
        const WorkItem item =
            schedulers[worker].next(plan, tasks.data(), [&] { return counter++; });
        if (!item.blocks.empty()) items[worker].push_back(item);
        return item.blocks.empty();
      });
    }
  }
};

/// Checks that a tile's work items join up, and that the merge finds their results in order.
void check_tile(const PagedPlan& plan, const Schedule& schedule, std::vector<WorkItem> items) {
  std::ranges::sort(items, {}, [](const WorkItem& item) { return item.blocks.begin; });
  const WorkItem& first = items.front();
  const TileRows rows = first.rows;
  const Range seen = first.sequence.keys_seen_by_any(
      {rows.first / plan.group, (rows.first + rows.count - 1) / plan.group + 1});
  if (!seen.empty()) {
    ASSERT_LE(std::max(first.blocks.begin << kKeyShift, first.keys.begin), seen.begin);
    ASSERT_GE(std::min(items.back().blocks.end << kKeyShift, first.keys.end), seen.end);
  }
  ASSERT_LE(first.keys.end, first.sequence.k_len);
  if (first.slot < 0) {
    ASSERT_EQ(items.size(), 1);
    return;
  }

  int block = first.blocks.begin;
  int slot = first.slot;
  for (const WorkItem& item : items) {
    ASSERT_EQ(std::pair(item.blocks.begin, item.slot), std::pair(block, slot));
    const int first_split = plan.split_of(block).index();
    block = item.blocks.end;
    const int last_split = plan.split_of(block - 1).index();
    slot += plan.invariant ? last_split - first_split + 1 : 1;
    if (plan.invariant && &item != &items.back()) {
      ASSERT_EQ(plan.split_of(block).index(), last_split + 1);
    }
  }
  ASSERT_TRUE(plan.may_cut_tiles());
  ASSERT_LE(rows.count, plan.slot_rows);
  const auto found = std::ranges::find_if(schedule.tasks, [&](const MergeTask& task) {
    return task.count > 0 && task.slot == first.slot;
  });
  ASSERT_NE(found, schedule.tasks.end());
  const MergeTask& task = *found;
  ASSERT_EQ(std::tuple(task.slot, task.count, task.rows.q_start, task.rows.first, task.rows.count),
            std::tuple(first.slot, slot - first.slot, rows.q_start, rows.first, rows.count));
}

void check(const PagedPlan& plan) {
  const Schedule schedule(plan);
  std::map<std::tuple<int, int, int>, std::vector<WorkItem>> tiles;
  for (const auto& items : schedule.items) {
    for (const WorkItem& item : items) {
      tiles[{item.index, item.kv_head, item.rows.first}].push_back(item);
    }
  }
  std::int64_t rows = 0;
  int cut = 0;
  for (const auto& [place, items] : tiles) {
    ASSERT_NO_FATAL_FAILURE(check_tile(plan, schedule, items));
    rows += items[0].rows.count;
    cut += items[0].slot >= 0 && items[0].kv_head == 0;
  }
  ASSERT_EQ(rows, plan.all_rows());

  int free_slot = 0;
  for (const MergeTask& task : schedule.tasks) {
    if (task.count == 0) continue;
    ASSERT_GE(task.slot, free_slot);
    free_slot = task.slot + task.count;
    --cut;
  }
  ASSERT_EQ(cut, 0);
  ASSERT_LE(free_slot, plan.slot_count());
}

TEST(PagedSchedule, GivesEveryRowAllItsKeysOnce) {
  std::mt19937 random(1);
  const auto pick = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  const auto below = [&](std::initializer_list<int> limits) {
    return static_cast<int>(random() % pick(limits));
  };
  for (int trial = 0; trial < 400; ++trial) {
    Batch batch(pick({1, 4, 7, 130}), pick({1, 2, 8, 40}));
    for (int count = pick({1, 2, 9, 70}); count > 0; --count) {
      batch.add(pick({1, 1, 1, below({6, 40, 300})}), below({3, 700, 9000, 1 << 17}));
    }
    batch.params.problem.q_rows += pick({0, 0, 5});
    if (trial % 5 == 0) {
      batch.params.problem.cu_seqlens_q = {};
      batch.params.problem.q_rows = pick({1, 1, 3, 200});
    }
    batch.params.batch_invariant = trial % 2 == 0;
    if (trial % 3 == 0) batch.params.problem.window_left = below({5000});
    const PagedRows rows{.item_cost = pick({0, 1, 2})};
    ASSERT_NO_FATAL_FAILURE(check({batch.params, kKeyShift, pick({7, 132, 396}), rows}))
        << "trial " << trial;
  }
}

TEST(PagedSchedule, BalancesTheBytesOfMixedLengths) {
  Batch batch(4, 8);
  int blocks = 0;
  for (int length = 100; length < 33000; length += length / 5) {
    batch.add(1, length);
    blocks += ceil_div(length, 1 << kKeyShift);
  }
  const PagedPlan plan(batch.params, kKeyShift, 132);
  for (const auto& items : Schedule(plan).items) {
    int own = 0;
    for (const WorkItem& item : items) own += item.blocks.size();
    EXPECT_LE(own, ceil_div(blocks, 16));
  }
}

TEST(PagedSchedule, GivesFewerBlocksToAShareOfManySequences) {
  Batch batch(4, 1);
  for (int i = 0; i < 20; ++i) batch.add(1, 100);
  batch.add(1, 58 << kKeyShift);
  const Schedule schedule({batch.params, kKeyShift, 2, {.item_cost = 2}});
  EXPECT_EQ(schedule.items[0].size(), 20);
  ASSERT_EQ(schedule.items[1].size(), 1);
  EXPECT_EQ(schedule.items[1][0].blocks.size(), 58);
}

TEST(PagedSchedule, KeepsEqualSequencesWholeWhereThatCostsLittle) {
  const auto cuts = [](int sequences) {
    Batch batch(4, 1);
    for (int i = 0; i < sequences; ++i) batch.add(1, 64 << kKeyShift);
    const Schedule schedule({batch.params, kKeyShift, 66, {.item_cost = 2}});
    return std::ranges::count_if(schedule.tasks,
                                 [](const MergeTask& task) { return task.count > 0; });
  };
  EXPECT_EQ(cuts(128), 0);
  EXPECT_GT(cuts(100), 0);
}

TEST(Split, CoversEveryPositionWithFewSplits) {
  int key = 0;
  for (int index = 0; key < kMaxExtent; ++index) {
    ASSERT_EQ(Split(key).index(), index);
    key = Split(key).end();
    ASSERT_EQ(Split(key - 1).index(), index);
    ASSERT_EQ(key % 512, 0);
  }
  EXPECT_EQ(Split((1 << 17) - 1).index(), 79);
}

TEST(PagedPlan, EqualPartsJoinUpToASequencesBlocks) {
  Batch batch(4, 2);
  for (const int length : {0, 1, 128, 129, 5000}) batch.add(1, length);
  batch.params.problem.window_left = 2000;
  const PagedPlan plan(batch.params, kKeyShift, 1);
  for (int index = 0; index < sequence_count(plan.problem); ++index) {
    for (const int parts : {1, 2, 16}) {
      const Range all = plan.at(index).blocks;
      int next = all.begin;
      for (int part = 0; part < parts; ++part) {
        const Range blocks = plan.part_of(index, 1, part, Divisor(parts)).blocks;
        EXPECT_EQ(blocks.begin, next);
        EXPECT_LE(blocks.size(), ceil_div(all.size(), parts));
        next = blocks.end;
      }
      EXPECT_EQ(next, all.end);
    }
  }
}

}  // namespace
}  // namespace fulmen::kernels::cuda

#include "kernels/cpu/paged/plan.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels/cpu/attention/head_group.h"
#include "kernels/cpu/attention/query_block.h"
#include "kernels/cpu/tasks.h"
#include "kernels/pages.h"

namespace fulmen::kernels::cpu {
namespace {

constexpr int kTasksPerThread = 2;
/// A streamed task takes many heads, so that it reads whole pages from end to end.
constexpr int kMaxStreamedHeads = 32;
/// With more rows, partial results would rival the keys in size, and blocks of rows do as well.
constexpr int kMaxSplitRows = 2 * kStripRows;

Range keys_seen(const Sequence& sequence) { return sequence.keys_seen_by_any({0, sequence.q_len}); }

void add_task(PagedTask task, bool split_keys, PagedPlan& plan) {
  if (!split_keys) {
    plan.tasks.push_back(task);
    return;
  }
  task.partial = plan.partial_rows;
  plan.merges.push_back(task);
  const Range splits = task.splits;
  task.cost /= splits.size();
  for (int split = splits.begin; split < splits.end; ++split) {
    task.splits = {split, split + 1};
    task.partial = plan.partial_rows;
    plan.partial_rows += task.all_rows();
    plan.tasks.push_back(task);
  }
}

/// Cuts a sequence into tasks that cost about `share` or less, as far as it can be cut.
void add_sequence(const AttentionProblem& problem, const Sequence& sequence, int index,
                  double share, PagedPlan& plan) {
  const std::int64_t rows = HeadGroup(problem, sequence, 0).row_count();
  if (rows == 0) return;
  const double head_cost = 2 * product_cost(problem, sequence) / problem.kv_heads;
  const Range splits = splits_of(keys_seen(sequence));
  const bool streamed = rows <= kMaxStreamedRows;
  const int most_heads = streamed ? min(problem.kv_heads, kMaxStreamedHeads) : 1;
  const bool split_keys =
      rows <= kMaxSplitRows && splits.size() > 1 && head_cost * most_heads > share;
  const double fitting_heads = std::ceil(share / head_cost * (split_keys ? splits.size() : 1));
  const auto heads = static_cast<int>(std::clamp<double>(fitting_heads, 1, most_heads));
  const std::int64_t block_rows = split_keys ? rows : choose_block_rows(problem, plan.threads);

  for (int head = 0; head < problem.kv_heads; head += heads) {
    // Under a causal mask the last rows are the longest, so they go first.
    for (std::int64_t row = (rows - 1) / block_rows * block_rows; row >= 0; row -= block_rows) {
      PagedTask task{.index = index,
                     .sequence = sequence,
                     .kv_heads = {head, min(head + heads, problem.kv_heads)},
                     .first_row = row,
                     .rows = static_cast<int>(min(block_rows, rows - row)),
                     .streamed = streamed,
                     .splits = splits};
      task.cost = head_cost * task.all_rows() / static_cast<double>(rows);
      add_task(task, split_keys, plan);
    }
  }
}

}  // namespace

PagedPlan plan_paged_attention(const AttentionProblem& problem, const PageTable& table,
                               int threads) {
  double cost = 0;
  for (int i = 0; i < sequence_count(problem); ++i) {
    const Sequence sequence = paged_sequence_at(problem, table, i);
    if (sequence.q_len > 0) cost += 2 * product_cost(problem, sequence);
  }
  PagedPlan plan;
  plan.threads = useful_threads(cost, threads);
  const double share = plan.threads == 1 ? cost : cost / (kTasksPerThread * plan.threads);
  for (int i = 0; i < sequence_count(problem); ++i) {
    add_sequence(problem, paged_sequence_at(problem, table, i), i, share, plan);
  }
  std::ranges::stable_sort(plan.tasks, std::greater(), &PagedTask::cost);
  return plan;
}

}  // namespace fulmen::kernels::cpu

// How work is cut into tasks for threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/thread_pool.h"
#include "kernels/cpu/scratch.h"
#include "kernels/params/attention.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::cpu {

/// How many of `threads` are worth waking for this many multiply-adds.
inline int useful_threads(double multiply_adds, int threads) {
  constexpr double kLeastPerThread = 2e6;  // Some tens of microseconds, which a wake-up costs too.
  return static_cast<int>(std::clamp<double>(multiply_adds / kLeastPerThread, 1, threads));
}

/// What moving one element through memory costs, in multiply-adds.
inline constexpr double kCostPerElement = 32;

/// Roughly what one product over a sequence's scores costs, in multiply-adds, with the loads and
/// the softmax counted as extra rows, keys and dims.
inline double product_cost(const AttentionProblem& problem, const Sequence& s) {
  constexpr double kOverhead = 16;
  if (s.q_len == 0 && s.k_len == 0) return 0;
  const double rows = static_cast<double>(s.q_len) * problem.heads + kOverhead * problem.kv_heads;
  const int keys = min(s.k_len, s.high - s.low + 1);
  return rows * (keys + kOverhead) * (problem.head_dim + kOverhead);
}

inline double product_cost(const AttentionProblem& problem) {
  double cost = 0;
  for (int i = 0; i < sequence_count(problem); ++i) {
    cost += product_cost(problem, sequence_at(problem, i));
  }
  return cost;
}

/// Calls `visit(batch, row, head)` for every vector of a tensor, for work that memory bounds.
template <typename Visit>
void for_each_vector(const HeadShape& shape, int threads, const Visit& visit) {
  constexpr std::int64_t kVectorsPerTask = 256;
  const std::int64_t count = std::int64_t{shape.batch} * shape.rows * shape.heads;
  const double cost = kCostPerElement * static_cast<double>(count) * shape.head_dim;
  const auto run = [&](std::int64_t task) {
    [[maybe_unused]] const FlushDenormals mode;
    const std::int64_t end = min(count, (task + 1) * kVectorsPerTask);
    for (std::int64_t i = task * kVectorsPerTask; i < end; ++i) {
      const std::int64_t token = i / shape.heads;
      visit(static_cast<int>(token / shape.rows), static_cast<int>(token % shape.rows),
            static_cast<int>(i % shape.heads));
    }
  };
  parallel_for(ceil_div(count, kVectorsPerTask), useful_threads(cost, threads), run);
}

/// Numbers the tasks of all sequences in a row.
class TaskList {
 public:
  struct Task {
    Sequence sequence;
    int sequence_index = 0;
    std::int64_t index = 0;  ///< Among the sequence's tasks.
  };

  /// `tasks_in(sequence)` says how many tasks a sequence has.
  template <typename Count>
  TaskList(const AttentionProblem& problem, const Count& tasks_in) {
    firsts_.reserve(static_cast<std::size_t>(sequence_count(problem)));
    for (int i = 0; i < sequence_count(problem); ++i) {
      const Sequence sequence = sequence_at(problem, i);
      firsts_.push_back({sequence, i, size_});
      size_ += tasks_in(sequence);
    }
  }

  [[nodiscard]] std::int64_t size() const { return size_; }

  Task operator[](std::int64_t task) const {
    const Task& first = *(std::ranges::upper_bound(firsts_, task, {}, &Task::index) - 1);
    return {first.sequence, first.sequence_index, task - first.index};
  }

 private:
  std::vector<Task> firsts_;  ///< Each sequence, with the number of its first task.
  std::int64_t size_ = 0;
};

}  // namespace fulmen::kernels::cpu

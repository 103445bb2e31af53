// The backward pass's scratch memory. All of it grows linearly with the sequences.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/common/padded_rows.h"
#include "kernels/cuda/common/plan.h"
#include "kernels/cuda/sm90/backward_config.h"
#include "kernels/cuda/sm90/query_tiles.h"

namespace fulmen::kernels::sm90 {

/// Into how many parts to cut each tile of keys: enough for two rounds of the GPU, so long as a
/// part has the steps to outweigh storing its sums.
inline int key_splits(const AttentionProblem& problem, const DkvConfig& config,
                      int multiprocessors) {
  constexpr int kLeastSteps = 8;
  const std::int64_t tiles =
      problem.kv_heads *
      (problem.packed() ? greater(problem.k_rows / config.keys(), greater(problem.batch, 1))
                        : cuda::most_tiles(problem, {cuda::Cut::Along::kKeys, config.keys()}));
  const int rows = problem.packed() ? problem.q_rows / greater(problem.batch, 1) : problem.q_rows;
  const std::int64_t steps =
      std::int64_t{problem.heads / problem.kv_heads} * ceil_div(rows, config.queries);
  return static_cast<int>(
      greater<std::int64_t>(lesser(2 * multiprocessors / tiles, steps / kLeastSteps), 1));
}

/// Offsets in bytes.
struct BackwardWorkspace {
  cuda::PaddedRows rows;
  int splits;
  std::size_t bytes = 0;
  std::size_t lse, delta, dq_sums, dk_parts, dv_parts, query_plan, key_plan;

  BackwardWorkspace(const AttentionProblem& problem, const BackwardConfig& config,
                    int multiprocessors)
      : rows(problem, config.dkv.queries),
        splits(key_splits(problem, config.dkv, multiprocessors)),
        lse(take(row_bytes(problem))),
        delta(take(row_bytes(problem))),
        dq_sums(take(config.dkv.with_dq() ? row_bytes(problem) * config.head_dim : 0)),
        dk_parts(take(part_bytes(problem))),
        dv_parts(take(part_bytes(problem))),
        query_plan(take(cuda::plan_bytes(problem, {cuda::Cut::Along::kQueries, kGroupRows}))),
        key_plan(take(cuda::plan_bytes(problem, {cuda::Cut::Along::kKeys, config.dkv.keys()}))) {}

 private:
  std::size_t take(std::size_t size) {
    const std::size_t start = bytes;
    bytes += round_up<std::size_t>(size, 256);
    return start;
  }

  [[nodiscard]] std::size_t row_bytes(const AttentionProblem& problem) const {
    return sizeof(float) * rows.start(problem.heads, 0);
  }

  [[nodiscard]] std::size_t part_bytes(const AttentionProblem& problem) const {
    if (splits == 1) return 0;
    return sizeof(float) * problem.tensor_batch() * problem.k_rows * problem.kv_heads * splits *
           problem.head_dim;
  }
};

}  // namespace fulmen::kernels::sm90

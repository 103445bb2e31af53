// How long the sm80 kernels take, to compare with the small ones.
#pragma once

#include "kernels/cuda/attention/cost.h"
#include "kernels/cuda/attention/sm80/config.h"

namespace fulmen::kernels::sm80 {

/// A multiprocessor needs two blocks of the forward kernel to be busy.
inline constexpr int kForwardBlocks = 2;
/// Estimates from the kernels' speed on long sequences; these two are not fitted.
inline constexpr cuda::Rates kForwardRates{1600, 0.1, 100, 0.01, 0.04, 0.04, 0.0024};
inline constexpr cuda::Rates kBackwardRates{800, 0.1, 100, 0.01, 0.02, 0.02, 0.0035};

inline double forward_time(const AttentionProblem& problem, int head_dim, bool score_mod,
                           const cuda::Launch& launch) {
  const cuda::Workload workload(problem, launch.multiprocessors);
  const ForwardConfig config =
      forward_config(head_dim, score_mod, takes_long_steps(head_dim, launch));
  return cuda::kernel_time(
      tiles_time(kForwardRates, {config.rows(), config.keys, head_dim, score_mod},
                 workload.key_steps(config.rows(), config.keys), workload.heads(), kForwardBlocks),
      2 * (workload.query_bytes() + workload.seen_bytes()));
}

/// How many tiles of keys run at once. Short tiles don't repay the splits that would fill all of a
/// multiprocessor's blocks.
inline int key_workers(const AttentionProblem& problem, const BackwardConfig& config,
                       const cuda::Launch& launch) {
  constexpr int kLeastSteps = 96;
  const int rows = problem.packed() ? problem.q_rows / max(problem.batch, 1) : problem.q_rows;
  const std::int64_t steps =
      std::int64_t{problem.heads / problem.kv_heads} * ceil_div(rows, config.step);
  return launch.multiprocessors * (steps >= kLeastSteps ? config.blocks : 1);
}

inline double backward_time(const AttentionProblem& problem, int head_dim, bool score_mod,
                            bool deterministic, const cuda::Launch& launch) {
  const cuda::Workload workload(problem, launch.multiprocessors);
  const BackwardConfig config = dkv_config(head_dim, score_mod, is_roomy(launch));
  const int splits =
      cuda::key_splits(problem, config.held, config.step, key_workers(problem, config, launch));
  const double compute = tiles_time(
      kBackwardRates, {config.held, config.step, head_dim, score_mod},
      workload.query_steps(config.held, config.step).repeated(workload.group()).split(splits),
      workload.kv_heads());
  const double queries = workload.query_bytes();
  const double sums = 2 * workload.query_bytes(config.step, head_dim);
  return cuda::kernel_time(0, 2 * queries + sums) +
         cuda::kernel_time(compute,
                           2 * (queries + sums + workload.key_bytes() + workload.seen_bytes())) +
         (deterministic ? 1.5 * forward_time(problem, head_dim, score_mod, launch)
                        : cuda::kernel_time(0, sums + queries)) +
         2 * cuda::parts_time(splits > 1 ? splits : 0, workload.key_bytes());
}

}  // namespace fulmen::kernels::sm80

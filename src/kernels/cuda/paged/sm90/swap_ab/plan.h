// Which calls the swap-AB kernel takes, and its launcher.
#pragma once

#include "kernels/cuda/paged/route.h"
#include "kernels/cuda/paged/workspace.h"

namespace fulmen::kernels::sm90 {

inline constexpr int kMostSwapAbRows = 64;

struct SwapAbConfig {
  int head_dim = 0;
  bool fp8 = false;
  int rows = 0;  ///< Of a tile: a multiple of 16.

  [[nodiscard]] constexpr int row_bytes() const { return fp8 ? head_dim : 2 * head_dim; }
  /// Of a row in shared memory.
  [[nodiscard]] constexpr int pitch() const {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(row_bytes())));
  }
  [[nodiscard]] constexpr int key_shift() const { return pitch() == 64 ? 7 : 6; }
  /// For narrower heads or more rows in 16 bits, other kernels are as fast.
  [[nodiscard]] constexpr bool exists() const {
    const bool wide = head_dim == 128 || head_dim == 256;
    return fp8 ? (wide || head_dim == 64 || head_dim == 96) && rows <= kMostSwapAbRows
               : wide && rows <= 32;
  }
  /// Consumer warpgroups. Two have half of the rows each, and read the same keys.
  [[nodiscard]] constexpr int groups() const { return rows == 64 && head_dim > 128 ? 2 : 1; }
  [[nodiscard]] constexpr int group_rows() const { return rows / groups(); }
  /// For each multiprocessor.
  [[nodiscard]] constexpr int blocks() const { return 2 / groups(); }
  /// Of keys, and of values: 128 KB for a multiprocessor.
  [[nodiscard]] constexpr int stages() const { return (groups() << 15 >> key_shift()) / pitch(); }
};

/// Its tile is for the most rows that a sequence can have. But where the tokens of a large packed
/// FP8 batch divide evenly, as when drafts are verified, it is for that share, and leaves any
/// longer sequence to the unified kernel.
inline SwapAbConfig swap_ab_config(const PagedAttentionParams& params) {
  const AttentionProblem& problem = params.problem;
  std::int64_t rows = cuda::most_rows(problem);
  if (cuda::is_worth_two_kernels(params) && problem.q_rows % problem.batch == 0 &&
      rows > kMostSwapAbRows && rows / problem.batch > cuda::kDecodeRows) {
    rows /= problem.batch;
  }
  return {problem.head_dim, size_of(params.cache.k.dtype) == 1,
          round_up(static_cast<int>(clamped<std::int64_t>(rows, 1, kMaxExtent)), 16)};
}

/// It leaves the decode kernels their calls.
inline bool suits_swap_ab(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                          cuda::PagedRoute route) {
  const HeadShape queries = cuda::query_shape(params.problem);
  return (route.unified || route.decode != cuda::PagedRoute::Decode::kFewRows) &&
         !params.batch_invariant && swap_ab_config(params).exists() &&
         mod_params.value_dim == queries.head_dim && cuda::has_whole_chunks(params.q, queries) &&
         cuda::has_whole_chunks(params.out, queries) && cuda::has_aligned_pools(params);
}

struct SwapAbPlan {
  SwapAbConfig config;
  cuda::PagedPlan schedule;
  cuda::PagedWorkspace workspace;

  SwapAbPlan(const PagedAttentionParams& params, int multiprocessors)
      : config(swap_ab_config(params)),
        schedule(params, config.key_shift(), config.blocks() * multiprocessors,
                 {.tile = config.rows, .most = config.rows, .item_cost = 2}),
        workspace(schedule, config.head_dim) {}
};

/// T is the cache's type.
template <typename T, int kHeadDim>
void launch_swap_ab(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                    const SwapAbPlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

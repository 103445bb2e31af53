// Which calls the FP8 decode kernel takes, and its launcher.
#pragma once

#include "kernels/cuda/paged/decode/decode.h"
#include "kernels/cuda/paged/workspace.h"

namespace fulmen::kernels::sm90 {

/// The most rows of a sequence, for each key/value head.
inline constexpr int kFp8DecodeRows = 128;

struct Fp8DecodeConfig {
  int head_dim = 0;
  int rows = 0;  ///< Of a tile: 16, 32, 64 or 128.

  /// Consumer warpgroups. Two have half of the rows each, and read the same keys.
  [[nodiscard]] constexpr int groups() const { return rows > 64 || rows * head_dim > 8192 ? 2 : 1; }
  [[nodiscard]] constexpr int group_rows() const { return rows / groups(); }
  /// For each multiprocessor.
  [[nodiscard]] constexpr int blocks() const { return 2 / groups(); }
  [[nodiscard]] constexpr int key_shift() const { return head_dim == 64 ? 7 : 6; }
  /// Of a row in shared memory.
  [[nodiscard]] constexpr int pitch() const { return round_up(head_dim, 64); }
  /// Of keys, and of values: 128 KB for a multiprocessor.
  [[nodiscard]] constexpr int stages() const { return (groups() << 15 >> key_shift()) / pitch(); }
};

inline bool suits_fp8_decode(const PagedAttentionParams& params, const ScoreModParams& mod_params) {
  const AttentionProblem& problem = params.problem;
  const int dim = problem.head_dim;
  return !params.batch_invariant && size_of(params.cache.k.dtype) == 1 &&
         (dim == 64 || dim == 96 || dim == 128 || dim == 256) && mod_params.value_dim == dim &&
         cuda::has_whole_chunks(params.q, cuda::query_shape(problem)) &&
         cuda::has_whole_chunks(params.out, cuda::query_shape(problem)) &&
         cuda::has_aligned_pools(params);
}

struct Fp8DecodePlan {
  Fp8DecodeConfig config;
  cuda::PagedPlan schedule;
  cuda::PagedWorkspace workspace;

  /// It takes the sequences that have at most `most_rows` for each key/value head.
  Fp8DecodePlan(const PagedAttentionParams& params, int most_rows, int multiprocessors)
      : config{params.problem.head_dim,
               max(static_cast<int>(std::bit_ceil(static_cast<unsigned>(most_rows))), 16)},
        schedule(params, config.key_shift(), config.blocks() * multiprocessors,
                 {.tile = config.rows, .most = most_rows}),
        workspace(schedule, config.head_dim) {}
};

void launch_fp8_decode(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                       const Fp8DecodePlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

// Which calls the swap-AB kernel takes, and its launcher.
#pragma once

#include "kernels/cuda/paged/decode/decode.h"
#include "kernels/cuda/paged/workspace.h"

namespace fulmen::kernels::sm90 {

struct SwapAbConfig {
  int head_dim = 0;
  bool fp8 = false;
  int rows = 0;  ///< Of a tile.
  bool three = false;

  [[nodiscard]] constexpr int row_bytes() const { return fp8 ? head_dim : 2 * head_dim; }
  /// Of a row in shared memory.
  [[nodiscard]] constexpr int pitch() const {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(row_bytes())));
  }
  [[nodiscard]] constexpr int key_shift() const { return pitch() == 64 ? 7 : 6; }
  [[nodiscard]] constexpr bool exists() const {
    if (three && (pitch() > 128 || rows > 32)) return false;
    return (head_dim == 64 || head_dim == 96 || head_dim == 128 || head_dim == 256) &&
           (rows == 16 || rows == 32 || rows == 64 || (fp8 && (rows == 48 || rows == 128)));
  }
  /// Consumer warpgroups. Two have half of the rows each, and read the same keys.
  [[nodiscard]] constexpr int groups() const {
    return rows > 64 || (rows == 64 && head_dim > 128) ? 2 : 1;
  }
  [[nodiscard]] constexpr int group_rows() const { return rows / groups(); }
  /// For each multiprocessor.
  [[nodiscard]] constexpr int blocks() const { return three ? 3 : 2 / groups(); }
  /// Of keys, and of values: 128 KB for a multiprocessor.
  [[nodiscard]] constexpr int stages() const {
    return three ? 3 : (groups() << 15 >> key_shift()) / pitch();
  }
};

/// The build with the smallest tile that has so many rows. It may not exist.
inline SwapAbConfig swap_ab_config(const PagedAttentionParams& params, std::int64_t rows) {
  SwapAbConfig config{params.problem.head_dim, size_of(params.cache.k.dtype) == 1, 16};
  while (config.rows <= 128 && (config.rows < rows || !config.exists())) config.rows += 16;
  SwapAbConfig three = config;
  three.three = cuda::tuning("PG_THREE", 0) != 0;
  return three.exists() ? three : config;
}

inline bool suits_swap_ab(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                          std::int64_t rows) {
  const HeadShape queries = cuda::query_shape(params.problem);
  return !params.batch_invariant && swap_ab_config(params, rows).exists() &&
         mod_params.value_dim == queries.head_dim && cuda::has_whole_chunks(params.q, queries) &&
         cuda::has_whole_chunks(params.out, queries) && cuda::has_aligned_pools(params);
}

struct SwapAbPlan {
  SwapAbConfig config;
  cuda::PagedPlan schedule;
  cuda::PagedWorkspace workspace;

  /// It takes the sequences that have at most `rows` for each key/value head.
  SwapAbPlan(const PagedAttentionParams& params, int rows, int multiprocessors)
      : config(swap_ab_config(params, rows)),
        schedule(params, config.key_shift(), config.blocks() * multiprocessors,
                 {.tile = config.rows, .most = rows}),
        workspace(schedule, config.head_dim) {}
};

/// T is the cache's type.
template <typename T, int kHeadDim>
void launch_swap_ab(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                    const SwapAbPlan& plan, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

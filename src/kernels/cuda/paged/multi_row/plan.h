// Which calls the multi-row decode kernel takes, and its launcher.
#pragma once

#include <bit>

#include "kernels/cuda/paged/decode/decode.h"
#include "kernels/cuda/paged/workspace.h"

namespace fulmen::kernels::cuda {

inline constexpr int kMultiRowWarps = 4;
/// The most rows of a sequence, for each key/value head.
inline constexpr int kMultiRows = 16 * kMultiRowWarps;

struct MultiRowConfig {
  int head_dim = 0;
  bool fp8 = false;

  [[nodiscard]] constexpr int row_bytes() const { return fp8 ? head_dim : 2 * head_dim; }
  /// For wider heads in 16 bits, the unified kernels are as fast.
  [[nodiscard]] constexpr bool exists() const {
    return head_dim == 64 || head_dim == 96 || (fp8 && (head_dim == 128 || head_dim == 256));
  }
  /// Of a row in shared memory.
  [[nodiscard]] constexpr int pitch() const {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(row_bytes())));
  }
  /// What one warp loads for a round, and what a warp computes on at a time.
  [[nodiscard]] constexpr int unit_keys() const { return pitch() <= 128 ? 32 : 16; }
  [[nodiscard]] constexpr int key_shift() const {
    return std::countr_zero(static_cast<unsigned>(kMultiRowWarps * unit_keys()));
  }
  [[nodiscard]] constexpr int stages() const { return pitch() == 64 ? 3 : 2; }
  /// For each multiprocessor. FP8 needs as many as registers allow, to hide its dequantisation.
  [[nodiscard]] constexpr int blocks() const {
    return !fp8 || head_dim == 256 ? 2 : pitch() == 64 ? 4 : 3;
  }
  /// The ring, and the scheduler.
  [[nodiscard]] constexpr int shared_bytes() const {
    return (stages() * 2 * pitch() << key_shift()) + 1024;
  }
};

inline MultiRowConfig multi_row_config(const PagedAttentionParams& params) {
  return {params.problem.head_dim, size_of(params.cache.k.dtype) == 1};
}

inline bool suits_multi_row(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                            const Launch& launch) {
  const AttentionProblem& problem = params.problem;
  return !params.batch_invariant && launch.architecture >= 80 &&
         multi_row_config(params).exists() && mod_params.value_dim == problem.head_dim &&
         problem.heads / problem.kv_heads <= kMultiRows &&
         has_whole_chunks(params.q, query_shape(problem)) && has_aligned_pools(params);
}

struct MultiRowPlan {
  MultiRowConfig config;
  PagedPlan schedule;
  PagedWorkspace workspace;

  MultiRowPlan(const PagedAttentionParams& params, const Launch& launch)
      : config(multi_row_config(params)),
        schedule(params, config.key_shift(), blocks_on(launch) * launch.multiprocessors,
                 {.tile = kMultiRows, .most = kMultiRows, .item_cost = 2}),
        workspace(schedule, config.head_dim) {}

 private:
  [[nodiscard]] int blocks_on(const Launch& launch) const {
    constexpr int kReserved = 1024;  // By the driver, for each block.
    return min((launch.shared_bytes + kReserved) / (config.shared_bytes() + kReserved),
               config.blocks());
  }
};

/// Computes the sequences that have at most kMultiRows, and leaves the others alone.
template <typename T, int kHeadDim>
void launch_multi_row(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                      const MultiRowPlan& plan, const Launch& launch);

}  // namespace fulmen::kernels::cuda

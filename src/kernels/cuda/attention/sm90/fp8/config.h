// The builds of the FP8 forward kernel.
#pragma once

#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/params/attention.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90::fp8 {

/// Register tiles need keys / 2 for S, keys / 8 for P and head_dim / 2 for O. ptxas gives them 200
/// with two consumer warpgroups and 128 with three.
struct Config {
  int head_dim = 0;
  int groups = 2;  ///< Consumer warpgroups, with 64 queries each.
  int keys = 0;    ///< In a block.
  int k_stages = 4;
  int v_stages = 4;
  int q_stages = 2;

  [[nodiscard]] constexpr TileShape tile() const { return {groups * kGroupRows, keys}; }
};

constexpr Config config_for(int head_dim) {
  if (head_dim == 64) return {.head_dim = 64, .groups = 3, .keys = 128};
  if (head_dim == 128) return {.head_dim = 128, .groups = 3, .keys = 96};
  return {.head_dim = 256, .keys = 96, .k_stages = 3, .v_stages = 2, .q_stages = 1};
}

/// The head dim of the smallest build that has room for both q and v.
inline int built_head_dim(const AttentionProblem& problem, const ScoreModParams& mod_params) {
  const int needed = max(problem.head_dim, mod_params.value_dim);
  if (needed <= 64) return 64;
  return needed <= 128 ? 128 : 256;
}

/// CMake compiles each head dim as a unit of its own.
template <int kHeadDim>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90::fp8

// The builds of the forward kernel.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/params/attention.h"

namespace fulmen::kernels::sm90 {

/// ptxas gives register tiles all but 32 of a thread's registers: 200 with two consumer warpgroups
/// and 128 with three. They need keys / 2 for S, keys / 4 for P and head_dim / 2 for O.
struct ForwardConfig {
  int head_dim = 0;
  int groups = 2;  ///< Consumer warpgroups, with 64 queries each.
  int keys = 0;    ///< In a block.
  int k_stages = 2;
  int v_stages = 2;
  int q_stages = 1;
  /// The output leaves through shared memory and TMA, in this many parts.
  int out_parts = 1;
  int staging_buffers = 1;
  ScoreClass scores = ScoreClass::kPlain;
  int bias_stages = 0;  ///< In a plain build that adds a bias, which comes by TMA.

  [[nodiscard]] constexpr int staged_columns() const { return head_dim / out_parts; }
  [[nodiscard]] constexpr TileShape tile() const { return {groups * kGroupRows, keys}; }
};

/// A third warpgroup gives each softmax twice as long to hide in, and reads keys from L2 a third
/// less often. It also makes tiles taller, which wastes work on short sequences.
constexpr bool has_tall_build(int head_dim) { return head_dim <= 128; }

constexpr ForwardConfig forward_config(int head_dim, bool tall) {
  if (head_dim <= 64) {
    return {head_dim,       /*groups=*/tall ? 3 : 2, /*keys=*/128,
            /*k_stages=*/4, /*v_stages=*/4,          /*q_stages=*/2};
  }
  if (head_dim == 96 && tall) {
    return {.head_dim = 96, .groups = 3, .keys = 96, .k_stages = 3, .v_stages = 3, .q_stages = 2};
  }
  if (head_dim == 128 && tall) {
    return {.head_dim = 128, .groups = 3, .keys = 80, .k_stages = 3, .v_stages = 3};
  }
  if (head_dim <= 128) return {.head_dim = head_dim, .keys = 128, .q_stages = 2};
  if (head_dim == 192) return {.head_dim = 192, .keys = 96, .out_parts = 3};
  return {.head_dim = 256, .keys = 64, .out_parts = 4, .staging_buffers = 2};
}

/// TMA takes twice as long over the 64-byte panels of head dim 96 when rows start inside a sector.
constexpr bool slows_tma(int built_dim, int dim) { return built_dim == 96 && dim % 16 != 0; }

/// For a bias alone (bias_ring.cuh). Wider heads leave it no room.
constexpr bool has_biased_build(int head_dim) { return head_dim <= 128; }

constexpr ForwardConfig biased_forward_config(int head_dim) {
  ForwardConfig config = forward_config(head_dim, /*tall=*/head_dim <= 64);
  config.bias_stages = head_dim == 32 ? 2 : 1;
  if (head_dim == 64) config.k_stages = config.v_stages = 3;
  if (head_dim == 128) config.q_stages = 1, config.out_parts = 2;
  return config;
}

/// Arithmetic on the scores is worth a third warpgroup at any length. A score modifier that loads
/// takes registers that three don't have, and shared memory for its windows.
constexpr ForwardConfig forward_config(int head_dim, ScoreClass scores) {
  ForwardConfig config = forward_config(head_dim, scores == ScoreClass::kArithmetic);
  config.scores = scores;
  if (!has_loads(scores)) return config;
  config.staging_buffers = 1;
  if (head_dim == 128) config.q_stages = 1, config.out_parts = 2;
  return config;
}

}  // namespace fulmen::kernels::sm90

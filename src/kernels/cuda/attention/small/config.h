// The launches of the small kernels. plan.h chooses them.
#pragma once

#include "kernels/cuda/attention/small/rows.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::small {

/// The keys of a forward step, and the rows of a backward one.
inline constexpr int kStep = 2 * kSlabRows;
inline constexpr int kMostWarps = 8;

inline PackedRows packed_rows(const AttentionProblem& problem, const ScoreModParams& mod_params) {
  return {problem, mod_params.dropout.threshold.drops};
}

constexpr int slab_bytes(int columns) { return 2 * kSlabRows * columns; }

/// A scheduler has registers for five warps of 96, four of 128, three of 168 or two of 255.
constexpr int forward_registers(int head_dim, bool score_mod) {
  if (head_dim <= 64) return score_mod ? 128 : head_dim <= 32 ? 80 : 96;
  if (head_dim <= 128) return score_mod ? 168 : 128;
  return head_dim <= 192 && !score_mod ? 168 : 255;
}

constexpr int backward_registers(int head_dim, bool score_mod) {
  if (head_dim <= 32) return score_mod ? 168 : 128;
  return head_dim != 128 && head_dim <= 192 && !score_mod ? 168 : 255;
}

constexpr int warps_per_slab(int head_dim) { return head_dim > 128 ? 2 : 1; }

struct ForwardPlan {
  int warps = 1;
  int tiles = 1;       ///< Of the rows of a key/value head.
  int splits = 1;      ///< Of a tile's keys.
  int step_slabs = 2;  ///< 1 if there are no more than 16 keys.
  int stages = 1;      ///< Up to 4. At least 2 if a block has several steps.

  [[nodiscard]] constexpr int shared_bytes(int head_dim) const {
    return (warps + 2 * step_slabs * stages) * slab_bytes(head_dim);
  }
};

struct BackwardPlan {
  int slabs = 1;       ///< Of keys, in a tile.
  int tiles = 1;       ///< Of the keys of a head.
  int key_splits = 1;  ///< Runs of tiles; no more than there are tiles.
  int row_splits = 1;  ///< Runs of steps; no more than there are steps.
  int step_slabs = 2;  ///< 1 if there are no more than 16 rows.

  /// How many fp32 parts a gradient is written in; 0 if it is written in place.
  [[nodiscard]] constexpr int dq_parts() const { return tiles > 1 ? key_splits : 0; }
  [[nodiscard]] constexpr int dkv_parts() const { return row_splits > 1 ? row_splits : 0; }

  [[nodiscard]] constexpr int shared_bytes(int head_dim) const {
    return (2 * slabs + 3 * step_slabs) * slab_bytes(head_dim) + slabs * slab_bytes(kStep) +
           2 * kStep * static_cast<int>(sizeof(float)) + kMostWarps;
  }
};

}  // namespace fulmen::kernels::small

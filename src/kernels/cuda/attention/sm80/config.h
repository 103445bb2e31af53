// The builds of the attention kernels, and which one a GPU gets for its shared memory.
#pragma once

#include "kernels/cuda/attention/backward_workspace.h"
#include "kernels/cuda/device/sm80/limits.h"

namespace fulmen::kernels::sm80 {

/// Shared memory limits mma.sync: a fragment that feeds only one slab of 16 rows takes longer to
/// load than to multiply. So a warp has two slabs wherever its registers hold their output.
struct ForwardConfig {
  int head_dim = 0;
  int warps = 4;
  int slabs = 2;
  int keys = 64;
  int stages = 1;  ///< Of K and of V. With one, each is loaded while the other is in use.
  bool holds_queries = false;  ///< In registers.
  bool score_mod = false;      ///< Whether scores go through the score modifier of
                               ///< attention/score_mod/score_mod.cuh.
  int blocks = 2;              ///< For each multiprocessor, as far as registers go.

  [[nodiscard]] constexpr int rows() const { return 16 * slabs * warps; }
  [[nodiscard]] constexpr cuda::StepCut cut() const {
    return {{cuda::Cut::Along::kQueries, rows()}, keys};
  }
};

constexpr bool has_two_step_sizes(int head_dim) { return head_dim > 128; }

/// Steps of 64 keys beat those of 32, but not at the price of a multiprocessor's second block.
inline bool takes_long_steps(int head_dim, const cuda::Launch& launch) {
  constexpr int kBesideTiles = 3 << 10;
  const auto blocks = [&](int keys) {
    return min(launch.shared_bytes / (2 * head_dim * (64 + 2 * keys) + kBesideTiles), 2);
  };
  return blocks(64) > 0 && blocks(64) == blocks(32);
}

constexpr ForwardConfig forward_config(int head_dim, bool score_mod, bool long_steps) {
  if (has_two_step_sizes(head_dim)) {
    if (long_steps && !score_mod) return {.head_dim = head_dim, .slabs = 1};
    return {.head_dim = head_dim,
            .slabs = 1,
            .keys = 32,
            .holds_queries = !score_mod,
            .score_mod = score_mod};
  }
  if (score_mod) return {head_dim, 4, 1, 64, 1, true, true};
  if (head_dim <= 64) return {.head_dim = head_dim, .stages = 2, .blocks = 3};
  return {head_dim};
}

/// A warp's part of a product: so many slabs of 16 rows, by so many columns.
struct Share {
  int slabs = 0;
  int columns = 0;
};

struct BackwardConfig {
  int head_dim = 0;
  int warps = 0;
  int held = 0;  ///< The tile's rows.
  int step = 0;
  int stages = 1;
  Share scores;     ///< Of S and dP: held by step.
  Share gradients;  ///< Of dk and dv, or of dq: held by head dim.
  Share dq;         ///< Of what a tile of keys adds to dq: step by head dim. None for queries.
  bool score_mod = false;
  int blocks = 2;

  [[nodiscard]] constexpr bool holds_keys() const { return dq.slabs > 0; }
  /// Whether a warp has whole rows of the gradients, so that P and dS can stay in its registers.
  [[nodiscard]] constexpr bool direct() const { return gradients.columns == head_dim; }
};

inline bool is_roomy(const cuda::Launch& launch) { return launch.shared_bytes >= kRoomyShared; }

/// `roomy` builds need an A100's shared memory, and the others fit every card since.
constexpr BackwardConfig dkv_config(int head_dim, bool score_mod, bool roomy) {
  const int d = head_dim;
  if (d == 256 && roomy && !score_mod)
    return {d, 8, 64, 64, 1, {2, 32}, {4, 32}, {4, 32}, false, 1};
  if (d > 128 && roomy) return {d, 8, 64, 64, 1, {1, 32}, {2, d / 4}, {2, d / 4}, score_mod, 1};
  if (d > 128) return {d, 4, 32, 32, 1, {1, 32}, {2, d / 4}, {2, d / 4}, score_mod};
  if (d > 64 && roomy && !score_mod)
    return {d, 8, 128, 64, 2, {2, 32}, {2, d / 2}, {d == 96 ? 1 : 2, d == 96 ? 48 : 32}, false, 1};
  if (d > 64 || score_mod) return {d, 4, 64, 64, 1, {1, 64}, {1, d}, {2, d / 2}, score_mod};
  return {d, 4, 128, 64, 2, {2, 32}, {2, d}, {2, d / 2}};
}

constexpr bool has_roomy_backward(int head_dim, bool score_mod) {
  return head_dim > (score_mod ? 128 : 64);
}

/// For the deterministic mode, in which tiles of keys add nothing to dq.
constexpr BackwardConfig dq_config(int head_dim, bool score_mod) {
  const int slabs = score_mod || head_dim > 128 ? 1 : 2;
  const int warps = score_mod && head_dim > 128 ? 2 : 4;
  const int stages = score_mod || head_dim > 192 ? 1 : 2;
  return {head_dim,          warps, 16 * slabs * warps, 32, stages, {slabs, 32},
          {slabs, head_dim}, {},    score_mod};
}

inline cuda::BackwardCuts backward_cuts(BackwardConfig dkv, bool deterministic) {
  if (!deterministic) return {dkv.held, dkv.step, 0, 0, dkv.head_dim};
  const BackwardConfig dq = dq_config(dkv.head_dim, dkv.score_mod);
  return {dkv.held, dkv.step, dq.held, dq.step};
}

}  // namespace fulmen::kernels::sm80

// The builds of the backward kernels.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/backward_workspace.h"
#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/params/attention.h"

namespace fulmen::kernels::sm90 {

/// The kernel that holds queries and computes dq.
struct DqConfig {
  int keys = 0;  ///< In a block.
  int k_stages = 2;
  int v_stages = 2;
  /// dP gets a turn to itself, which holds V for half as long.
  bool dp_turn = false;

  [[nodiscard]] constexpr TileShape tile() const { return {2 * kGroupRows, keys}; }
};

/// How the two warpgroups of the kernel that holds keys share the work.
enum class DkvSplit : std::uint8_t {
  kKeys,             ///< Each has 64 keys, and both of their gradients.
  kKeysFusedDq,      ///< The same, and they add their share of dq to fp32 sums in global memory.
  kKeysDqWarpgroup,  ///< As kKeys, and a third warpgroup adds dq to those sums.
  kGradients,        ///< Both have the same 64 keys: one computes dv and the other dk.
};

struct DkvConfig {
  DkvSplit split = DkvSplit::kKeys;
  int queries = 0;  ///< In a block.
  int q_stages = 3;
  int do_stages = 2;
  int k_stages = 2;
  int v_stages = 1;
  int dscore_stages = 1;
  bool holds_keys = false;  ///< Whether K and V are operands in registers.

  [[nodiscard]] constexpr int keys() const { return split == DkvSplit::kGradients ? 64 : 128; }
  [[nodiscard]] constexpr bool has_dq_warpgroup() const {
    return split == DkvSplit::kKeysDqWarpgroup;
  }
  [[nodiscard]] constexpr bool with_dq() const {
    return split == DkvSplit::kKeysFusedDq || has_dq_warpgroup();
  }
  [[nodiscard]] constexpr int groups() const { return has_dq_warpgroup() ? 3 : 2; }
};

struct BackwardConfig {
  int head_dim = 0;
  DkvConfig dkv;
  DqConfig dq{};  ///< Unused when `dkv` computes dq as well.
  ScoreClass scores = ScoreClass::kPlain;
  bool drops = false;  ///< The fused-dq kernel, which has no ScoreMod, can do dropout.

  [[nodiscard]] constexpr cuda::BackwardCuts cuts(int dq_splits = 1) const {
    if (dkv.with_dq()) return {dkv.keys(), dkv.queries, 0, 0, head_dim};
    return {dkv.keys(), dkv.queries, dq.tile().rows, dq.keys, 0, 1, dq_splits};
  }
};

/// Where dq comes from. All but the first add it up with atomics, and save two products of seven.
enum class DqMethod : std::uint8_t { kSecondPass, kFused, kWarpgroup };

constexpr bool has_build(int head_dim, ScoreClass scores, DqMethod method) {
  if (method == DqMethod::kSecondPass) return true;
  if (scores == ScoreClass::kAll) return false;
  // A third warpgroup leaves the others too few registers for wider gradients.
  if (method == DqMethod::kWarpgroup) return head_dim <= 96;
  // The two warpgroups compute 64 x 64 of dq each. At 64 that wins only under dropout.
  return !has_loads(scores) && (head_dim == 128 || (head_dim == 64 && has_score_mod(scores)));
}

constexpr BackwardConfig fused_dq_config(int head_dim, ScoreClass scores) {
  return {.head_dim = head_dim,
          .dkv = {DkvSplit::kKeysFusedDq, 2 * 64 * 64 / head_dim},
          .drops = has_score_mod(scores)};
}

constexpr BackwardConfig two_pass_config(int head_dim) {
  if (head_dim <= 64) {
    return {head_dim,
            {.queries = 128, .do_stages = 3, .v_stages = 2},
            {.keys = 128, .k_stages = 4, .v_stages = 4}};
  }
  if (head_dim == 96) {
    return {96,
            {.queries = 96, .do_stages = 3, .v_stages = 2},
            {.keys = 128, .k_stages = 3, .v_stages = 3}};
  }
  if (head_dim == 128) {
    return {128, {.queries = 64, .do_stages = 3, .v_stages = 2}, {.keys = 128, .k_stages = 3}};
  }
  if (head_dim == 192) {
    return {192,
            {.split = DkvSplit::kGradients, .queries = 64, .do_stages = 3, .k_stages = 1},
            {.keys = 64, .k_stages = 3}};
  }
  return {256,
          {.split = DkvSplit::kGradients, .queries = 64, .q_stages = 2, .k_stages = 1},
          {.keys = 64, .v_stages = 1, .dp_turn = true}};
}

constexpr BackwardConfig dq_warpgroup_config(int head_dim, ScoreClass scores) {
  const int stages = head_dim <= 64 ? 4 : 3;
  return {.head_dim = head_dim,
          .dkv = {.split = DkvSplit::kKeysDqWarpgroup,
                  .queries = 64,
                  .q_stages = stages,
                  .do_stages = head_dim > 64 && has_loads(scores) ? 2 : stages,
                  .v_stages = head_dim <= 64 ? 2 : 1,
                  .dscore_stages = head_dim <= 64 ? 3 : 2,
                  .holds_keys = head_dim <= 64 && !has_score_mod(scores)},
          .scores = scores};
}

/// A score modifier's windows take the room of a stage or two.
constexpr BackwardConfig two_pass_config(int head_dim, ScoreClass scores) {
  BackwardConfig config = two_pass_config(head_dim);
  config.scores = scores;
  if (has_score_mod(scores) && head_dim == 96) config.dkv.queries = 64, config.dq.v_stages = 2;
  if (!has_loads(scores)) return config;
  if (head_dim == 64) config.dkv.queries = 64, config.dkv.q_stages = config.dkv.do_stages = 4;
  if (head_dim == 128) config.dkv.v_stages = 1, config.dq.k_stages = 2;
  if (head_dim == 256) config.dq = {.keys = 32, .k_stages = 3};
  return config;
}

constexpr BackwardConfig backward_config(int head_dim, ScoreClass scores, DqMethod method) {
  if (method == DqMethod::kFused) return fused_dq_config(head_dim, scores);
  if (method == DqMethod::kWarpgroup) return dq_warpgroup_config(head_dim, scores);
  return two_pass_config(head_dim, scores);
}

}  // namespace fulmen::kernels::sm90

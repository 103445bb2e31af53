// The builds of the backward kernels.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/backward_workspace.h"
#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/cuda/attention/workload.h"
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
  kKeys,         ///< Each has 64 keys, and both of their gradients.
  kKeysFusedDq,  ///< The same, and they add their share of dq to fp32 sums in global memory.
  kGradients,    ///< Both have the same 64 keys: one computes dv and the other dk.
};

struct DkvConfig {
  DkvSplit split = DkvSplit::kKeys;
  int queries = 0;  ///< In a block.
  int q_stages = 3;
  int do_stages = 2;
  int k_stages = 2;
  int v_stages = 1;

  [[nodiscard]] constexpr int keys() const { return split == DkvSplit::kGradients ? 64 : 128; }
  [[nodiscard]] constexpr bool with_dq() const { return split == DkvSplit::kKeysFusedDq; }
};

struct BackwardConfig {
  int head_dim = 0;
  DkvConfig dkv;
  DqConfig dq;  ///< Unused when `dkv` computes dq as well.
  ScoreClass scores = ScoreClass::kPlain;
  bool drops = false;  ///< The fused-dq kernel, which has no ScoreMod, can do dropout.

  [[nodiscard]] constexpr cuda::BackwardCuts cuts() const {
    if (dkv.with_dq()) return {dkv.keys(), dkv.queries, 0, 0, head_dim};
    return {dkv.keys(), dkv.queries, dq.tile().rows, dq.keys};
  }
};

/// The two warpgroups compute 64 x 64 of dq each, and both gradients of their keys beside it.
constexpr bool can_fuse_dq(int head_dim) { return head_dim == 64 || head_dim == 128; }

constexpr BackwardConfig backward_config(int head_dim, bool fused_dq) {
  if (fused_dq) return {head_dim, {DkvSplit::kKeysFusedDq, 2 * 64 * 64 / head_dim}, {}};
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

/// A score modifier's windows take the room of a stage or two.
constexpr BackwardConfig two_pass_config(int head_dim, ScoreClass scores) {
  BackwardConfig config = backward_config(head_dim, false);
  config.scores = scores;
  if (!has_loads(scores)) return config;
  if (head_dim == 64) config.dkv.queries = 64, config.dkv.q_stages = config.dkv.do_stages = 4;
  if (head_dim == 128) config.dkv.v_stages = 1, config.dq.k_stages = 2;
  if (head_dim == 256) config.dq = {.keys = 32, .k_stages = 3};
  return config;
}

/// Fusing dq saves two products in seven, but clears, adds to and reads back fp32 sums for
/// every query, however few keys it sees, and for the padding of every sequence.
/// The sums of a group of heads stay in L2 only while its tiles walk in step, which planned tiles
/// don't.
inline bool fuses_dq(const AttentionBackwardParams& params, int head_dim) {
  const AttentionProblem& problem = params.problem;
  if (!can_fuse_dq(head_dim) || params.deterministic) return false;
  if (cuda::needs_plan(problem) && problem.heads != problem.kv_heads) return false;
  const cuda::Workload workload = cuda::typical_workload(problem);
  return workload.q_len >= 256 && workload.keys_per_query >= (head_dim == 64 ? 1024 : 1536);
}

/// Of the options that change scores, only dropout alone can.
inline bool fuses_dq(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     int head_dim) {
  ScoreModParams rest = mod_params;
  rest.dropout = {};
  return !has_score_mod(cuda::score_class(rest)) && fuses_dq(params, head_dim);
}

}  // namespace fulmen::kernels::sm90

// Attention backward with mma.sync.
//
// Algorithm. A block holds a tile of keys with their values, and steps through the blocks of Q and
// dO that see them, for every head of their group:
//
//   S^T = K Q^T and dP^T = V dO^T  ->  P^T and dS^T  ->  dV += P^T dO and dK += dS^T Q
//
// It also adds dS K to fp32 sums of dq, by atomics. In the deterministic mode it doesn't, and the
// same kernel runs once more with the sides exchanged: it holds Q and dO, and sums only dq.
//
// Shared memory. The held rows; one or two stages of streamed rows, with their LSEs and deltas;
// dS^T; P^T, unless it stays in registers; in a varied build, each warp's score modifier.
//
// Barriers. The block's: when a step's rows have landed, when P^T and dS^T are written, and with
// one stage, when it is free for the next copies, which then run during the product for dq.
#pragma once

#include "kernels/cuda/attention/sm80/backward_block.cuh"
#include "kernels/cuda/attention/sm80/launchers.h"

namespace fulmen::kernels::sm80 {

/// The configuration comes as Named::kConfig because nvcc can't take a struct value here.
template <typename T, typename Named>
__global__ void __launch_bounds__(32 * Named::kConfig.warps, Named::kConfig.blocks)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  if constexpr (FULMEN_ARCHITECTURE >= 80) {
    constexpr BackwardConfig kConfig = Named::kConfig;
    const auto tile = arguments.grid.at<kConfig.holds_keys()>(static_cast<int>(blockIdx.x));
    if (tile.index >= 0) BackwardBlock<T, kConfig>(arguments, tile).run();
  }
}

template <int kHeadDim, bool kScoreMod, bool kRoomy>
struct DkvFor {
  static constexpr BackwardConfig kConfig = dkv_config(kHeadDim, kScoreMod, kRoomy);
  static constexpr int kLimit = kRoomy ? kRoomyShared : kTightShared;
};

template <int kHeadDim, bool kScoreMod>
struct DqFor {
  static constexpr BackwardConfig kConfig = dq_config(kHeadDim, kScoreMod);
  static constexpr int kLimit = kTightShared;
};

template <typename T, typename Named>
void launch_tiles(const BackwardArguments& arguments, const cuda::Launch& launch) {
  constexpr int kBytes = sizeof(BackwardShared<T, Named::kConfig>);
  static_assert(kBytes <= Named::kLimit);
  cuda::launch_kernel<backward_kernel<T, Named>>(
      arguments, {arguments.grid.size(), 32 * Named::kConfig.warps, kBytes}, launch,
      "attention_backward");
}

template <typename T, typename Dkv>
void launch_backward_as(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const cuda::Launch& launch) {
  constexpr BackwardConfig kConfig = Dkv::kConfig;
  const AttentionProblem& problem = params.problem;
  const cuda::BackwardWorkspace workspace(
      params, mod_params, backward_cuts(kConfig, params.deterministic), launch.multiprocessors);
  const cuda::QueryStatistics statistics = workspace.statistics();
  workspace.prepare(launch);
  launch_tiles<T, Dkv>(
      {{problem, mod_params, workspace.key_cut(), workspace.key_order(), launch},
       mod_params,
       {params.k, params.v},
       {params.q, params.dout},
       statistics,
       {{workspace.dk(), problem.head_dim}, {workspace.dv(), mod_params.value_dim}},
       workspace.dq_sums()},
      launch);
  workspace.add_parts(launch);
  if (!params.deterministic) {
    return finish_dq(params, mod_params, statistics.rows, workspace.dq_sums(), kConfig.head_dim,
                     launch);
  }
  const cuda::RowSink dq{params.dq, problem.head_dim};
  launch_tiles<T, DqFor<kConfig.head_dim, kConfig.varied>>(
      {{problem, mod_params, workspace.query_cut(), workspace.query_order(), launch},
       mod_params,
       {params.q, params.dout},
       {params.k, params.v},
       statistics,
       {dq, dq},
       nullptr},
      launch);
}

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const cuda::Launch& launch) {
  constexpr bool kScoreMod = has_score_mod(kClass);
  if constexpr (has_roomy_backward(kHeadDim, kScoreMod)) {
    if (is_roomy(launch)) {
      return launch_backward_as<T, DkvFor<kHeadDim, kScoreMod, true>>(params, mod_params, launch);
    }
  }
  launch_backward_as<T, DkvFor<kHeadDim, kScoreMod, false>>(params, mod_params, launch);
}

}  // namespace fulmen::kernels::sm80

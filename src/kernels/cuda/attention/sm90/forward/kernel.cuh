// Attention forward on Hopper.
//
// Algorithm. A block stays on its multiprocessor and works through tiles of queries. Each consumer
// warpgroup owns 64 of a tile's queries and streams through its blocks of keys. In its turn it
// issues O += P V for one block and S = Q K^T for the next; then it turns S into P (softmax.cuh)
// while the other warpgroups have the tensor cores. The stream runs on across tiles: the next block
// may be the next tile's first, so there is no prologue or epilogue to wait for.
//
// Shared memory (layout.cuh). Q for each warpgroup; a ring of K blocks and one of V blocks;
// 16 rows of output for each warp; a ring of tile descriptions. A varied build has the score
// modifier of attention/score_mod/score_mod.cuh for each warp too.
//
// Barriers. Every ring is a Pipeline with a thread of its own to fill it: `full` ends when TMA's
// bytes are in, and `empty` when every warp that reads the stage has arrived. In a cluster of two,
// each block loads half of K and V for both, and `empty` counts the warps of both. Named barriers
// pass the turn round the warpgroups.
#pragma once

#include "kernels/cuda/attention/sm90/forward/consumer.cuh"
#include "kernels/cuda/attention/sm90/launchers.h"
#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"

namespace fulmen::kernels::sm90 {

/// One thread's whole job: announces the block's tiles one by one, and loads their queries.
template <typename T, ForwardConfig kConfig>
FULMEN_DEVICE void schedule_and_load_queries(const ForwardArguments<kConfig.scores>& arguments,
                                             ForwardShared<T, kConfig>& shared) {
  const auto& work = arguments.work;
  // Every other warp waits for its first tile from here, and so for the kernel before this one.
  cudaGridDependencySynchronize();
  for (int step = 0;; ++step) {
    const QueryTile tile = work.fetch(step, kConfig.tile());
    shared.queue.push(step, tile);
    if (tile.blocks == 0) return;
    shared.q.load(work, tile, step, arguments.q, shared.q_pipelines);
  }
}

/// The configuration comes as Named::kConfig because nvcc can't take a struct value here.
template <typename T, typename Named>
__global__ void __launch_bounds__(block_threads(Named::kConfig.groups), 1) attention_forward_kernel(
    const __grid_constant__ ForwardArguments<Named::kConfig.scores> arguments) {
  constexpr ForwardConfig kConfig = Named::kConfig;
  auto& shared = dynamic_shared<ForwardShared<T, kConfig>>();
  const auto& work = arguments.work;
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) init_stream_barriers(shared, work.cluster());
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.q);
    prefetch_map(arguments.k);
    prefetch_map(arguments.v);
  }
  publish_barriers(work.cluster() > 1);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    give_registers<producer_registers(kConfig.groups)>();
    if (!elect_one()) return;
    if (warp == 0) schedule_and_load_queries(arguments, shared);
    if (warp == 1) load_key_blocks(work, shared.queue, arguments.k, shared.k, shared.k_pipeline);
    if (warp == 2) load_key_blocks(work, shared.queue, arguments.v, shared.v, shared.v_pipeline);
  } else {
    take_registers<consumer_registers(kConfig.groups)>();
    ForwardConsumer<T, kConfig>(arguments, shared, warp - 4).run();
  }
}

template <typename T, typename Named>
void launch_forward_as(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       const cuda::Launch& launch) {
  constexpr ForwardConfig kConfig = Named::kConfig;
  using Shared = ForwardShared<T, kConfig>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  const AttentionProblem& problem = params.problem;
  const int value_dim = mod_params.value_dim;
  // Narrow heads are bound by their exponentials, and gain nothing from shared loads.
  const Pairing pairing =
      kConfig.head_dim >= 128 ? best_pairing(problem, kConfig.tile()) : Pairing::kNone;
  const auto work = query_work<kConfig.scores>(problem, mod_params, kConfig.tile(), pairing,
                                               params.workspace, launch);
  const Grid grid{work.blocks, block_threads(kConfig.groups), sizeof(Shared), work.cluster()};

  constexpr int kColumns = panel_columns(kConfig.head_dim);
  const CUtensorMap q = query_map(problem, params.q, {kGroupRows, kColumns});
  const Box key_box{kConfig.keys / grid.cluster, kColumns};
  // TMA stores whole 16-byte chunks, even at the end of a row.
  const bool out_by_tma = cuda::is_plain_16_bit(params.out, query_shape(problem, value_dim));
  const ForwardArguments<kConfig.scores> arguments{
      .q = q,
      .k = key_map(problem, params.k, key_box),
      .v = key_map(problem, params.v, key_box, value_dim),
      .out_map = out_by_tma ? query_map(problem, params.out, {16, kColumns}, value_dim) : q,
      .work = work,
      .sinks = mod_params.sinks,
      .out = {params.out, value_dim},
      .lse = params.lse,
      .out_by_tma = out_by_tma,
      .sole = cuda::single_option(mod_params, params.q.dtype)};
  launch_kernel<attention_forward_kernel<T, Named>>(arguments, grid, launch, "attention");
}

/// kChoice is a ScoreClass, or says whether a plain build is tall.
template <int kHeadDim, auto kChoice>
struct ForwardFor {
  static constexpr ForwardConfig kConfig = forward_config(kHeadDim, kChoice);
};

template <typename T, int kHeadDim, ScoreClass kClass>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch) {
  if constexpr (!has_score_mod(kClass) && has_tall_build(kHeadDim)) {
    if (wants_tall(params.problem)) {
      return launch_forward_as<T, ForwardFor<kHeadDim, true>>(params, mod_params, launch);
    }
  }
  launch_forward_as<T, ForwardFor<kHeadDim, kClass>>(params, mod_params, launch);
}

}  // namespace fulmen::kernels::sm90

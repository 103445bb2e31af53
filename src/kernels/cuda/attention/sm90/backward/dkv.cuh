// dk and dv on Hopper.
//
// Algorithm. A block stays on its multiprocessor and works through tiles of keys. For each it
// streams the blocks of Q and dO that see those keys, for every head of their group, and keeps dk
// and dv in registers; so grouped heads need neither copies nor atomics. Scores are computed
// transposed, which leaves P^T and dS^T in registers in the layout that the next products take.
// dkv_split_keys.cuh, dkv_split_gradients.cuh and dkv_fused_dq.cuh have the ways of
// sharing this out.
//
// Shared memory (dkv_layout.cuh). The tile's K and V; a ring of Q blocks with their LSEs,
// and one of dO blocks with their deltas; a ring of tile descriptions.
//
// Barriers. Every ring is a Pipeline, which one thread fills.
#pragma once

#include "kernels/cuda/attention/sm90/backward/dkv_fused_dq.cuh"
#include "kernels/cuda/attention/sm90/backward/dkv_split_gradients.cuh"
#include "kernels/cuda/attention/sm90/backward/dkv_split_keys.cuh"
#include "kernels/cuda/attention/sm90/backward/dq_warpgroup.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"

namespace fulmen::kernels::sm90 {

/// One thread's whole job: announces the block's tiles one by one, and loads their K and V.
template <typename Arguments, typename Shared>
FULMEN_DEVICE void schedule_and_load_keys(const Arguments& arguments, Shared& shared) {
  for (int step = 0;; ++step) {
    const auto tile = arguments.work.fetch(step, static_cast<int>(blockIdx.x));
    shared.queue.push(step, tile);
    if (tile.steps.left == 0) return;
    // An idle tile may be spare rows that hold anything, so it reads the zeros past their end.
    const MapPlace place = key_place(arguments.work.problem(), tile.sequence, tile.kv_head)
                               .below(tile.idle ? tile.sequence.k_len : tile.key);
    fill(Cursor(shared.k_pipeline, step), shared.k, arguments.k, place, Reuse::kNone);
    fill(Cursor(shared.v_pipeline, step), shared.v, arguments.v, place, Reuse::kNone);
  }
}

/// Fills a ring with blocks of Q, or of dO, and their statistics.
template <typename Block, int kStages>
struct BlockLoader {
  const CUtensorMap& map;
  const float* statistics;
  QueryRing<Block, kStages> ring;
  Cursor<kStages> cursor{ring.pipeline};

  template <typename ScratchRow>
  FULMEN_DEVICE void load(MapPlace place, const ScratchRow& scratch_row) {
    constexpr int kStatisticsBytes = Block::kRows * sizeof(float);
    cursor.wait_empty();
    cursor.full().arrive_expecting(Block::kBytes + kStatisticsBytes);
    load_tile(ring.blocks[cursor.stage()], map, place, cursor.full(), Reuse::kNormal);
    load_bytes(ring.statistics[cursor.stage()], statistics + scratch_row(), kStatisticsBytes,
               cursor.full());
    cursor.advance();
  }
};

/// One thread's whole job: every step's block for each of the loaders.
template <int kRows, typename Arguments, typename Queue, typename... Loaders>
FULMEN_DEVICE void load_query_blocks(const Arguments& arguments, Queue& queue, Loaders... loaders) {
  for (typename Queue::Reader tiles(queue.pipeline);; tiles.advance()) {
    const auto& tile = queue.wait(tiles);
    auto steps = tile.steps;
    if (steps.left == 0) return;
    const MapPlace start = query_place(arguments.work.problem(), tile.sequence, 0);
    const int scratch_block = tile.scratch_block;
    tiles.empty().arrive();

#pragma unroll 1
    for (; steps.left > 0; steps.advance()) {
      const int block = block_of(steps, kRows);
      const auto scratch_row = [&] {
        return arguments.statistics.rows.start(steps.head, scratch_block + block);
      };
      (loaders.load({start.row + block * kRows, steps.head, start.batch}, scratch_row), ...);
    }
  }
}

struct DkvRegisters {
  int producer, consumer, dq = 0;
};

constexpr DkvRegisters dkv_registers(BackwardConfig config) {
  if (config.dkv.has_dq_warpgroup())
    return config.head_dim <= 64 ? DkvRegisters{40, 200, 72} : DkvRegisters{32, 200, 80};
  // With dq at this width the register tiles are 208 words, which takes all that can be had.
  if (config.dkv.with_dq() && config.head_dim == 128) return {24, 240};
  return {producer_registers(2), consumer_registers(2)};
}

template <typename T, typename Named>
__global__ void __launch_bounds__(block_threads(Named::kConfig.dkv.groups()), 1)
    attention_dkv_kernel(
        const __grid_constant__ DkvArguments<has_score_mod(Named::kConfig.scores)> arguments) {
  constexpr BackwardConfig kConfig = Named::kConfig;
  constexpr DkvRegisters kRegisters = dkv_registers(kConfig);
  auto& shared = dynamic_shared<DkvShared<T, kConfig>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers();
  publish_barriers(false);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    give_registers<kRegisters.producer>();
    if constexpr (kConfig.drops) {
      if (const int group = warp - 2; group >= 0) {
        return shared.cells[group].draw_all(arguments.dropout, shared.queue, 64 * group);
      }
    }
    if (!elect_one()) return;
    if (warp == 0) {
      // After the dq kernel, all that this one reads is ready, so it fills the multiprocessors that
      // dq leaves early. It still waits before it ends, for the sake of whatever comes next.
      if (kConfig.dkv.with_dq()) cudaGridDependencySynchronize();
      schedule_and_load_keys(arguments, shared);
      cudaGridDependencySynchronize();
    }
    constexpr int kRows = kConfig.dkv.queries;
    const BlockLoader queries{arguments.q, arguments.statistics.lse, shared.q_ring()};
    const BlockLoader douts{arguments.dout, arguments.statistics.delta, shared.do_ring()};
    if constexpr (kConfig.drops) {
      // The rings' stages come free by turns, so one thread keeps neither waiting.
      if (warp == 1) load_query_blocks<kRows>(arguments, shared.queue, queries, douts);
    } else {
      if (warp == 1) load_query_blocks<kRows>(arguments, shared.queue, queries);
      if (warp == 2) load_query_blocks<kRows>(arguments, shared.queue, douts);
    }
  } else if (kConfig.dkv.has_dq_warpgroup() && warp >= 12) {
    if constexpr (kConfig.dkv.has_dq_warpgroup()) {
      give_registers<kRegisters.dq>();
      sum_dq(arguments, shared, warp - 12);
    }
  } else {
    take_registers<kRegisters.consumer>();
    if constexpr (kConfig.dkv.split == DkvSplit::kKeysFusedDq) {
      FusedDqConsumer<T, kConfig>(arguments, shared, warp - 4).run();
    } else if constexpr (kConfig.dkv.split != DkvSplit::kGradients) {
      SplitKeysConsumer<T, kConfig>(arguments, shared, warp - 4).run();
    } else if (warp < 8) {
      RoleConsumer<T, kConfig, Role::kValues>(arguments, shared, warp - 4).run();
    } else {
      RoleConsumer<T, kConfig, Role::kKeys>(arguments, shared, warp - 8).run();
    }
  }
}

}  // namespace fulmen::kernels::sm90

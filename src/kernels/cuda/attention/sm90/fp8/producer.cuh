// The FP8 forward kernel's loading threads, but for the keys', which
// attention/sm90/kv_block_iterator.cuh has.
#pragma once

#include "kernels/cuda/attention/score_mod/head_values.cuh"
#include "kernels/cuda/attention/sm90/fp8/layout.cuh"

namespace fulmen::kernels::sm90::fp8 {

FULMEN_DEVICE HeadNumbers head_numbers(const Arguments& arguments, const QueryTile& tile) {
  const AttentionProblem& problem = arguments.work.problem;
  if (tile.blocks == 0) return {};
  const auto scale = [&](const HeadValues& scales, int head) {
    return cuda::input_scale(scales, problem, tile.index, head);
  };
  const int kv_head = tile.head / (problem.heads / problem.kv_heads);
  return {problem.scale * scale(arguments.q_scale, tile.head) * scale(arguments.k_scale, kv_head),
          scale(arguments.v_scale, kv_head),
          cuda::sink_of(arguments.sinks, problem, tile.index, tile.head)};
}

/// One thread's whole job: announces the block's tiles one by one, and loads their queries.
template <Config kConfig>
FULMEN_DEVICE void schedule_and_load_queries(const Arguments& arguments, Shared<kConfig>& shared) {
  const QueryWork& work = arguments.work;
  // Every other warp waits for its first tile from here, and so for the transposed values.
  cudaGridDependencySynchronize();
  for (int step = 0;; ++step) {
    const QueryTile tile =
        with_aligned_keys(work.fetch(step, kConfig.tile()), kConfig.keys, kPanelKeys);
    const QueryQueue::Reader slot(shared.queue.pipeline, step);
    slot.wait_empty();
    shared.heads[slot.stage()] = head_numbers(arguments, tile);
    shared.queue.push(step, tile);
    if (tile.blocks == 0) return;
    shared.q.load(work, tile, step, arguments.q, shared.q_pipelines);
  }
}

/// load_bytes, into both blocks of a cluster if there is one.
FULMEN_DEVICE void load_for_cluster(void* target, const void* source, int bytes, Barrier& barrier,
                                    bool clustered) {
  if (bytes == 0) return;
  if (!clustered) return load_bytes(target, source, bytes, barrier);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(barrier.address()), "h"(std::uint16_t{0b11})
      : "memory");
}

/// One thread's whole job: every block of values of every tile. Panels that were not written come
/// from the zeros instead, because a probability of 0 would not hide a NaN.
template <Config kConfig>
FULMEN_DEVICE void load_value_blocks(const Arguments& arguments, Shared<kConfig>& shared) {
  using Block = typename Shared<kConfig>::ValueBlock;
  const AttentionProblem& problem = arguments.work.problem;
  const bool clustered = arguments.work.cluster() > 1;
  const int share = clustered ? Block::kBytes / 2 : Block::kBytes;
  const int skipped = clustered ? cluster_rank() * share : 0;

  Cursor ring(shared.v_pipeline);
  for (QueryQueue::Reader tiles(shared.queue.pipeline);; tiles.advance()) {
    const QueryTile& tile = shared.queue.wait(tiles);
    int blocks = tile.blocks;
    if (blocks == 0) break;
    const ValuePanels& panels = arguments.panels;
    const std::int64_t panel =
        panels.first_panel(problem, tile.sequence.k_start, tile.index) + tile.key / kPanelKeys;
    const int kv_head = tile.head / (problem.heads / problem.kv_heads);
    const std::byte* source = arguments.values + panels.offset(kv_head, panel) + skipped;
    int keys_left = ValuePanels::seen_keys(tile.sequence).end - tile.key;
    tiles.empty().arrive();

#pragma unroll 1
    for (; blocks > 0; --blocks, ring.advance()) {
      const int written = ceil_div(clamped(keys_left, 0, int{kConfig.keys}), int{kPanelKeys});
      const int bytes = clamped(written * Block::kPanelBytes - skipped, 0, share);
      unsigned char* target = shared.v[ring.stage()].bytes + skipped;
      ring.wait_empty();
      ring.full().arrive_expecting(Block::kBytes);
      load_for_cluster(target, source, bytes, ring.full(), clustered);
      load_for_cluster(target + bytes, arguments.values, share - bytes, ring.full(), clustered);
      source -= Block::kBytes;
      keys_left += kConfig.keys;
    }
  }
  if (clustered) ring.drain();
}

}  // namespace fulmen::kernels::sm90::fp8

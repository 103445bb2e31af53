// Attention forward on Hopper, with both products in FP8.
//
// Algorithm. The tiles, turns and stream of blocks are those of attention/sm90/forward/kernel.cuh.
// A first kernel transposes V (value_panels.h). P is rounded to e4m3 against a reference that
// follows the scores up and down (softmax.cuh), and every few blocks the output leaves the tensor
// cores' short accumulator (promoted_accumulator.cuh).
//
// Shared memory. Q for each warpgroup; a ring of K blocks and one of V blocks; 16 rows
// for each warp, which are its bank and then its output; a ring of tiles, with their heads' scales.
//
// Barriers. As in attention/sm90/forward/kernel.cuh, clusters of two included.
#pragma once

#include "kernels/cuda/attention/score_mod/head_values.cuh"
#include "kernels/cuda/attention/sm90/forward/mainloop.cuh"
#include "kernels/cuda/attention/sm90/fp8/config.h"
#include "kernels/cuda/attention/sm90/fp8/probabilities.cuh"
#include "kernels/cuda/attention/sm90/fp8/promoted_accumulator.cuh"
#include "kernels/cuda/attention/sm90/fp8/softmax.cuh"
#include "kernels/cuda/attention/sm90/fp8/value_panels.h"
#include "kernels/cuda/attention/sm90/kv_block_iterator.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"

namespace fulmen::kernels::sm90::fp8 {

struct Arguments {
  CUtensorMap q, k, out_map;
  QueryWork work;
  ValuePanels panels;
  const std::byte* values;
  HeadValues q_scale, k_scale, v_scale, sinks;
  cuda::RowSink out;
  RowTensor lse;
  bool out_by_tma;
};

/// The numbers of a tile's head.
struct HeadNumbers {
  float score_scale = 0.0F;
  float value_scale = 0.0F;
  float sink = -cuda::kInfinity;
};

template <Config kConfig>
struct Shared {
  static constexpr int kWarps = 4 * kConfig.groups;
  using ValueBlock = SharedTile<__nv_fp8_e4m3, kConfig.head_dim, kConfig.keys / 2, kPanelKeys / 2>;
  static_assert(ValueBlock::kPanels <= ValuePanels::kZeroPanels);

  GroupBuffers<Fp8Tile<kGroupRows, kConfig.head_dim>, kConfig.groups, kConfig.q_stages> q;
  Fp8Tile<kConfig.keys, kConfig.head_dim> k[kConfig.k_stages];
  ValueBlock v[kConfig.v_stages];
  typename PromotedAccumulator<kConfig.head_dim>::Buffer out[kWarps];

  QueryQueue queue;
  HeadNumbers heads[QueryQueue::kStages];  ///< Come and go with the queue's tiles.
  Pipeline<kConfig.q_stages> q_pipelines[kConfig.groups];
  Pipeline<kConfig.k_stages> k_pipeline;
  Pipeline<kConfig.v_stages> v_pipeline;
};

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

template <Config kConfig>
class Consumer : public ForwardMainloop<Consumer<kConfig>, kConfig, Arguments, Shared<kConfig>,
                                        KvBlockIterator<kConfig.keys>, Probs<kConfig.keys>> {
  using Mainloop = typename Consumer::ForwardMainloop;
  friend Mainloop;

 public:
  using Mainloop::Mainloop;

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    Mainloop::start();
    do {
      softmax_block(/*deposits=*/false);
      int blocks = 0;
      while (!iterator_.last()) {
        Mainloop::next_block();
        const bool due = ++blocks == kDepositKeys / kKeys;
        if (due) blocks = 0;
        softmax_block(due);
      }
    } while (Mainloop::next_tile());
    Mainloop::finish();
  }

 private:
  using Mainloop::arguments_, Mainloop::shared_, Mainloop::warp_, Mainloop::tiles_, Mainloop::tile;
  using Mainloop::iterator_, Mainloop::started_, Mainloop::scores_, Mainloop::probs_,
      Mainloop::output_;

  static constexpr int kKeys = kConfig.keys;
  static constexpr int kHeadDim = kConfig.head_dim;

  FULMEN_DEVICE const HeadNumbers& head() const { return shared_.heads[tiles_.stage()]; }

  FULMEN_DEVICE bool open_tile(const QueryQueue::Reader& cursor) {
    return iterator_.open(shared_.queue.wait(cursor), warp_);
  }

  FULMEN_DEVICE void add_values(const typename Shared<kConfig>::ValueBlock& values) {
    add_weighted(output_, probs_, values);
  }

  /// Turns the block's scores into probabilities.
  FULMEN_DEVICE void softmax_block(bool deposits) {
    const float scale = head().score_scale;
    Mainloop::await_scores();
    // Any earlier, while the scores are running, and ptxas serialises the products.
    if (deposits) promoted_.deposit(output_, shared_.out[warp_]);
    if (!iterator_.seen()) return;

    if (started_ && !iterator_.masked() &&
        softmax_.try_probs(scores_, scale * cuda::kLog2E, deposits, probs_)) {
      return;
    }
    cuda::finalise_scores(scores_, scale);
    if (iterator_.masked()) iterator_.mask(scores_, tile(), warp_);
    float factor[2];
    softmax_.rebase(scores_, deposits, probs_, factor);
    if (started_) output_.scale_rows(factor);
    promoted_.scale_rows(factor);
    started_ = true;
  }

  /// Stores the warp's rows of the output and the LSE, and starts afresh.
  FULMEN_DEVICE void close_tile() {
    float factor[2], lse[2];
    softmax_.finish(factor, lse);
    cuda::add_sink(head().sink, factor, lse);
    factor[0] *= head().value_scale;
    factor[1] *= head().value_scale;
    promoted_.withdraw(output_, shared_.out[warp_]);
    output_.scale_rows(factor);

    const cuda::RowPlace place = warp_rows(tile(), warp_);
    if (arguments_.out_by_tma) {
      const MapPlace start = query_place(arguments_.work.problem, tile().sequence, place.head);
      store_by_tma(start.below(tile().row + warp_ * 16), place.rows);
    } else {
      cuda::store_rows<__nv_bfloat16>(output_, arguments_.out, place);
    }
    cuda::store_lse(lse, arguments_.lse, place);

    tiles_.release();
    output_.clear();
    softmax_ = {};
    started_ = false;
  }

  FULMEN_DEVICE void store_by_tma(MapPlace place, int rows) {
    auto& buffer = shared_.out[warp_];
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 64) {
      Operand<__nv_bfloat16, 64> rounded;
      rounded.round_from(output_, column);
      buffer.write(0, column, rounded);
    }
    fence_shared_for_async();
    __syncwarp();
    if (rows > 0 && cuda::lane_index() == 0) {
      store_tile(buffer, arguments_.out_map, place, 0, Reuse::kNone);
    }
  }

  PromotedAccumulator<kHeadDim> promoted_;
  Softmax<kKeys> softmax_;
};

template <int kHeadDim>
__global__ void __launch_bounds__(block_threads(config_for(kHeadDim).groups), 1)
    forward_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Config kConfig = config_for(kHeadDim);
  auto& shared = dynamic_shared<Shared<kConfig>>();
  const QueryWork& work = arguments.work;
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) init_mainloop_barriers(shared, work.cluster());
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.q);
    prefetch_map(arguments.k);
  }
  publish_barriers(work.cluster() > 1);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    give_registers<producer_registers(kConfig.groups)>();
    if (!elect_one()) return;
    if (warp == 0) schedule_and_load_queries(arguments, shared);
    if (warp == 1) load_key_blocks(work, shared.queue, arguments.k, shared.k, shared.k_pipeline);
    if (warp == 2) load_value_blocks(arguments, shared);
  } else {
    take_registers<consumer_registers(kConfig.groups)>();
    Consumer<kConfig>(arguments, shared, warp - 4).run();
  }
}

/// q or k in the tiles' unit of 16 bits. An odd head dim is followed by a zero.
inline HeadTensor in_pairs(const HeadTensor& tensor) {
  return {.data = tensor.data,
          .batch_stride = tensor.batch_stride / 2,
          .row_stride = tensor.row_stride / 2,
          .head_stride = tensor.head_stride / 2,
          .dtype = DType::kBFloat16};
}

template <int kHeadDim>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch) {
  constexpr Config kConfig = config_for(kHeadDim);
  static_assert(sizeof(Shared<kConfig>) <= kSharedMemoryLimit);
  const AttentionProblem& problem = params.problem;
  const ValuePanels panels(problem, kConfig.head_dim);
  auto* values = static_cast<std::byte*>(params.workspace);
  // Narrow heads are bound by their exponentials, and gain nothing from shared loads.
  const Pairing pairing = kHeadDim >= 128 ? best_pairing(problem, kConfig.tile()) : Pairing::kNone;
  const QueryWork work(problem, kConfig.tile(), pairing, values + panels.bytes(), launch);
  transpose_values(problem, params.v, mod_params.value_dim, panels, values, launch);

  constexpr int kColumns = panel_columns(kConfig.head_dim / 2);
  const int pairs = ceil_div(problem.head_dim, 2);
  const CUtensorMap q = query_map(problem, in_pairs(params.q), {kGroupRows, kColumns}, pairs);
  const Box key_box{kConfig.keys / work.cluster(), kColumns};
  // TMA stores whole 16-byte chunks, even at the end of a row.
  const bool out_by_tma =
      cuda::is_plain_16_bit(params.out, query_shape(problem, mod_params.value_dim));
  const Box out_box{16, panel_columns(kConfig.head_dim)};
  const Arguments arguments{
      .q = q,
      .k = key_map(problem, in_pairs(params.k), key_box, pairs),
      .out_map = out_by_tma ? query_map(problem, params.out, out_box, mod_params.value_dim) : q,
      .work = work,
      .panels = panels,
      .values = values,
      .q_scale = mod_params.q_scale,
      .k_scale = mod_params.k_scale,
      .v_scale = mod_params.v_scale,
      .sinks = mod_params.sinks,
      .out = {params.out, mod_params.value_dim},
      .lse = params.lse,
      .out_by_tma = out_by_tma,
  };
  const Grid grid{work.blocks, block_threads(kConfig.groups), sizeof(Shared<kConfig>),
                  work.cluster()};
  launch_kernel<forward_kernel<kHeadDim>>(arguments, grid, launch, "attention");
}

}  // namespace fulmen::kernels::sm90::fp8

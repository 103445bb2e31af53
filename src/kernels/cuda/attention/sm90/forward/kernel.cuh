// Attention forward on Hopper.
//
// Algorithm. A persistent, warp-specialised block works through tiles of queries. Each consumer
// warpgroup owns 64 of a tile's queries and streams through its blocks of keys. In its turn it
// issues O += P V for one block and S = Q K^T for the next; then it turns S into P (softmax.cuh)
// while the other warpgroups have the tensor cores (ping-pong). The stream runs on across tiles:
// the next block may be the next tile's first, so there is no prologue or epilogue to wait for.
// With split-KV a tile has only a run of its keys, and attention/combine.h merges the runs.
//
// Shared memory. Q for each warpgroup; a ring of K blocks and one of V blocks;
// 16 rows of output for each warp; a ring of tile descriptions. A score_mod build has the score
// modifier of attention/score_mod/score_mod.cuh for each warp too, and a biased one a BiasRing.
//
// Barriers. Every ring is a Pipeline with a thread of its own to fill it: `full` ends when TMA's
// bytes are in, and `empty` when every warp that reads the stage has arrived. In a cluster of two,
// each block loads half of K and V for both, and `empty` counts the warps of both. Named barriers
// pass the turn round the warpgroups.
#pragma once

#include "kernels/cuda/attention/sm90/forward/bias_ring.cuh"
#include "kernels/cuda/attention/sm90/forward/config.h"
#include "kernels/cuda/attention/sm90/forward/mainloop.cuh"
#include "kernels/cuda/attention/sm90/launchers.h"
#include "kernels/cuda/attention/sm90/mod_kv_block_iterator.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"

namespace fulmen::kernels::sm90 {

template <ScoreClass kClass>
struct ForwardArguments {
  CUtensorMap q, k, v, out_map, bias;
  QueryWorkFor<kClass> work;
  HeadValues sinks;
  cuda::RowSink out;
  RowTensor lse, factors;  ///< As in ForwardResults.
  Reuse query_reuse;       ///< Of q and the output.
  bool out_by_tma;
  BiasAxes bias_axes;
  cuda::SingleOption single_option;
};

template <typename T, ForwardConfig kConfig>
struct ForwardShared {
  static constexpr int kWarps = 4 * kConfig.groups;
  using Block = SharedTile<T, kConfig.keys, kConfig.head_dim>;

  GroupBuffers<SharedTile<T, kGroupRows, kConfig.head_dim>, kConfig.groups, kConfig.q_stages> q;
  Block k[kConfig.k_stages];
  Block v[kConfig.v_stages];
  SharedTile<T, 16, kConfig.staged_columns()> out[kWarps][kConfig.staging_buffers];
  Optional<has_score_mod(kConfig.scores),
           cuda::ScoreMod<kConfig.keys, false, kConfig.scores>[kWarps]>
      mod;
  Optional<(kConfig.bias_stages > 0), BiasRing<T, kConfig>> bias;

  QueryQueue queue;
  Pipeline<kConfig.q_stages> q_pipelines[kConfig.groups];
  Pipeline<kConfig.k_stages> k_pipeline;
  Pipeline<kConfig.v_stages> v_pipeline;
};

template <typename T, ForwardConfig kConfig>
class ForwardConsumer
    : public ForwardMainloop<ForwardConsumer<T, kConfig>, kConfig, ForwardArguments<kConfig.scores>,
                             ForwardShared<T, kConfig>,
                             KvBlockIteratorFor<kConfig.keys, kConfig.scores>,
                             Operand<T, kConfig.keys>> {
  using Mainloop = typename ForwardConsumer::ForwardMainloop;
  friend Mainloop;

 public:
  using Mainloop::Mainloop;

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    Mainloop::start();
    do {
      if constexpr (has_score_mod(kConfig.scores)) {
        // The score modifier is long, so the instruction cache gets only one copy of it.
        for (;; Mainloop::next_block()) {
          softmax_block();
          if constexpr (has_single_options(kConfig.scores)) run_unmasked();
          if (iterator_.last()) break;
        }
      } else {
        softmax_block();
        while (!iterator_.last()) {
          Mainloop::next_block();
          softmax_block();
        }
      }
    } while (Mainloop::next_tile());
    Mainloop::finish();
  }

 private:
  using Mainloop::arguments_, Mainloop::shared_, Mainloop::warp_, Mainloop::tiles_, Mainloop::tile;
  using Mainloop::iterator_, Mainloop::started_, Mainloop::scores_, Mainloop::probs_,
      Mainloop::output_;

  FULMEN_DEVICE bool open_tile(const QueryQueue::Reader& cursor) {
    const QueryTile& tile = shared_.queue.wait(cursor);
    if constexpr (has_score_mod(kConfig.scores)) {
      return iterator_.open(arguments_.work, tile, warp_, shared_.mod[warp_]);
    } else {
      return iterator_.open(tile, warp_);
    }
  }

  /// Takes the next blocks, as far as they hide nothing, in a loop for the call's one option.
  FULMEN_DEVICE void run_unmasked() {
    if (arguments_.single_option == cuda::SingleOption::kNone) return;
    int blocks = iterator_.unmasked_run(tile(), warp_);
    if (blocks <= 0) return;
    started_ = true;
    cuda::with_single_mod<T>(arguments_.single_option, shared_.mod[warp_],
                             arguments_.work.mod_params, iterator_.place_below(), [&](auto change) {
#pragma unroll 1
                               for (; blocks > 0; --blocks) {
                                 Mainloop::template next_block</*kPlain=*/true>();
                                 const auto dropped = change.dropped(iterator_.place());
                                 Mainloop::template await_scores</*kPlain=*/true>();
                                 const float scale = change.apply(scores_, iterator_.place());
                                 if (!softmax_.try_probs(scores_, scale * cuda::kLog2E, probs_)) {
                                   cuda::finalise_scores(scores_, scale);
                                   softmax_.rebase(scores_, probs_, output_);
                                 }
                                 change.drop(probs_, dropped);
                               }
                             });
  }

  template <typename Block>
  FULMEN_DEVICE void add_values(const Block& values) {
    multiply(output_, probs_, columns_of(values), Sum::kAdd);
  }

  /// Turns the block's scores into probabilities.
  FULMEN_DEVICE void softmax_block() requires(!has_score_mod(kConfig.scores)) {
    const float scale = arguments_.work.problem.scale;
    if constexpr (kConfig.bias_stages > 0) {
      // Until the probabilities are made, their registers are free.
      shared_.bias.read(probs_, warp_, blocks_);
      Mainloop::await_scores();
      shared_.bias.release(warp_, blocks_++);
      if (!iterator_.seen()) return;
#pragma unroll
      for (int i = 0; i < scores_.kSize; ++i) {
        const float2 bias = cuda::unpack_pair<T>(probs_.pairs[i / 2]);
        scores_[i] = fmaf(scores_[i], scale, i % 2 == 0 ? bias.x : bias.y);
      }
      to_probs(1.0F, false);
    } else {
      Mainloop::await_scores();
      if (iterator_.seen()) to_probs(scale, false);
    }
  }

  FULMEN_DEVICE void softmax_block() requires(has_score_mod(kConfig.scores)) {
    const ScoreModParams& mod_params = arguments_.work.mod_params;
    auto& mod = shared_.mod[warp_];
    const auto dropped = mod.dropped(mod_params, iterator_.place());
    const bool rising = mod.rises(mod_params, iterator_.place(), has_loads(kConfig.scores));
    Mainloop::await_scores();
    float scale = 1.0F;
    if (iterator_.seen()) {
      scale = mod.apply(mod_params, scores_, iterator_.place());
    } else {
      mod.skip();
    }
    iterator_.fetch_next(mod_params, mod);
    if (!iterator_.seen()) return;
    to_probs(scale, rising);
    mod.drop(mod_params, probs_, dropped);
  }

  FULMEN_DEVICE void to_probs(float scale, bool rising) {
    if (started_ && !rising && !iterator_.masked() &&
        softmax_.try_probs(scores_, scale * cuda::kLog2E, probs_)) {
      return;
    }
    cuda::finalise_scores(scores_, scale);
    if (iterator_.masked()) iterator_.mask(scores_, tile(), warp_);
    softmax_.rebase(scores_, probs_, output_);
    started_ = true;
  }

  /// Stores the warp's rows of the output and the LSE, and starts afresh.
  FULMEN_DEVICE void close_tile() {
    float factor[2], lse[2];
    softmax_.finish(factor, lse);
    const cuda::RowPlace place = warp_rows(tile(), warp_, arguments_.work.dense.splits());
    if (arguments_.factors.data != nullptr) {
      cuda::store_lse(factor, arguments_.factors, place);
      lse[0] = softmax_.reference(0), lse[1] = softmax_.reference(1);
    }
    const AttentionProblem& problem = arguments_.work.problem;
    cuda::add_sink(cuda::sink_of(arguments_.sinks, problem, tile().index, tile().head), factor,
                   lse);
    if constexpr (has_arithmetic(kConfig.scores)) {
      const int kv_head = tile().head / (problem.heads / problem.kv_heads);
      const auto of_head =
          cuda::ResultFactors::of(problem, arguments_.work.mod_params, tile().index, kv_head);
      for (float& of_row : factor) of_row *= of_head.values;
    }
    output_.scale_rows(factor);

    if (arguments_.out_by_tma) {
      const MapPlace start = query_place(problem, tile().sequence, place.head);
      store_by_tma(start.below(tile().row + warp_ * 16), place.rows);
    } else {
      cuda::store_rows<T>(output_, arguments_.out, place);
    }
    cuda::store_lse(lse, arguments_.lse, place);

    tiles_.release();
    output_.clear();
    softmax_ = {};
    started_ = false;
  }

  /// Each warp has its own buffer and its own store, so warps never wait for each other.
  FULMEN_DEVICE void store_by_tma(MapPlace place, int rows) {
    constexpr int kColumns = kConfig.staged_columns();
#pragma unroll
    for (int column = 0; column < kConfig.head_dim; column += kColumns) {
      auto& buffer = shared_.out[warp_][column / kColumns % kConfig.staging_buffers];
      Operand<T, kColumns> rounded;
      rounded.round_from(output_, column);
      wait_stores_read<kConfig.staging_buffers - 1>();
      __syncwarp();
      buffer.write(0, 0, rounded);
      fence_shared_for_async();
      __syncwarp();
      if (rows > 0 && cuda::lane_index() == 0) {
        store_tile(buffer, arguments_.out_map, place, column, arguments_.query_reuse);
      }
    }
  }

  cuda::OnlineSoftmax softmax_;
  unsigned blocks_ = 0;  ///< Of a bias, so far.
};

/// One thread's whole job: announces the block's tiles one by one, and loads their queries.
template <typename T, ForwardConfig kConfig>
FULMEN_DEVICE void schedule_and_load_queries(const ForwardArguments<kConfig.scores>& arguments,
                                             ForwardShared<T, kConfig>& shared) {
  const auto& work = arguments.work;
  // Every other warp waits for its first tile from here, and so for the kernel before this one.
  cudaGridDependencySynchronize();
  for (int step = 0;; ++step) {
    const QueryTile tile = kConfig.bias_stages > 0
                               ? biased_tile(work, step, kConfig.tile(), arguments.bias_axes)
                               : work.fetch(step, kConfig.tile());
    shared.queue.push(step, tile);
    if (tile.blocks == 0) return;
#pragma unroll 1
    for (int group = 0; group < kConfig.groups; ++group) {
      fill(Cursor(shared.q_pipelines[group], step), shared.q.tiles[group], arguments.q,
           work.group_place(tile, group), arguments.query_reuse);
    }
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
  constexpr bool kBiased = kConfig.bias_stages > 0;
  if (warp == 0 && elect_one()) {
    init_mainloop_barriers(shared, work.cluster());
    if constexpr (kBiased) shared.bias.init_barriers(shared.queue);
  }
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
    if constexpr (kBiased) {
      if (warp == 3) shared.bias.load_all(shared.queue, arguments.bias, arguments.bias_axes);
    }
  } else {
    take_registers<consumer_registers(kConfig.groups)>();
    ForwardConsumer<T, kConfig>(arguments, shared, warp - 4).run();
  }
}

template <typename T, typename Named>
void launch_forward_as(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       int splits, const cuda::Launch& launch) {
  constexpr ForwardConfig kConfig = Named::kConfig;
  using Shared = ForwardShared<T, kConfig>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  const AttentionProblem& problem = params.problem;
  const int value_dim = mod_params.value_dim;
  // Narrow heads are bound by their exponentials, and gain nothing from shared loads.
  const Pairing pairing = kConfig.head_dim >= 128 && kConfig.bias_stages == 0
                              ? best_pairing(problem, kConfig.tile())
                              : Pairing::kNone;
  const cuda::SplitKv split_kv(params, mod_params, splits);
  const cuda::ForwardResults results = split_kv.results(params.workspace);
  const auto work = query_work<kConfig.scores>(
      problem, mod_params, kConfig.tile(), pairing,
      static_cast<char*>(params.workspace) + split_kv.bytes(), launch, splits);
  const Grid grid{work.blocks, block_threads(kConfig.groups), sizeof(Shared), work.cluster()};

  constexpr int kColumns = panel_columns(kConfig.head_dim);
  const CUtensorMap q = query_map(problem, params.q, {kGroupRows, kColumns});
  const Box key_box{kConfig.keys / grid.cluster, kColumns};
  // TMA stores whole 16-byte chunks, even at the end of a row.
  const bool out_by_tma = cuda::is_plain_16_bit(results.out, query_shape(problem, value_dim)) &&
                          !slows_tma(kConfig.head_dim, value_dim);
  const ForwardArguments<kConfig.scores> arguments{
      .q = q,
      .k = key_map(problem, params.k, key_box),
      .v = key_map(problem, params.v, key_box, value_dim),
      .out_map = out_by_tma ? query_map(problem, params.out, {16, kColumns}, value_dim) : q,
      .bias = kConfig.bias_stages > 0 ? bias_map(problem, mod_params.bias, kConfig.keys) : q,
      .work = work,
      .sinks = results.sinks,
      .out = {results.out, value_dim},
      .lse = results.lse,
      .factors = results.factors,
      // Heads that share lines of L2 must find them still there.
      .query_reuse = (problem.head_dim | value_dim) % 64 == 0 ? Reuse::kNone : Reuse::kNormal,
      .out_by_tma = out_by_tma,
      .bias_axes = BiasAxes(mod_params.bias),
      .single_option = cuda::single_option(mod_params, params.q.dtype)};
  launch_kernel<attention_forward_kernel<T, Named>>(arguments, grid, launch, "attention");
  split_kv.combine(params.workspace, launch);
}

/// kChoice is a ScoreClass, or says whether a plain build is tall.
template <int kHeadDim, auto kChoice>
struct ForwardFor {
  static constexpr ForwardConfig kConfig = forward_config(kHeadDim, kChoice);
};

template <int kHeadDim>
struct BiasedForwardFor {
  static constexpr ForwardConfig kConfig = biased_forward_config(kHeadDim);
};

template <typename T, int kHeadDim, ScoreClass kClass>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const ForwardPlan& plan, const cuda::Launch& launch) {
  if constexpr (!has_score_mod(kClass) && has_biased_build(kHeadDim)) {
    if (mod_params.bias.present()) {
      return launch_forward_as<T, BiasedForwardFor<kHeadDim>>(params, mod_params, plan.splits,
                                                              launch);
    }
  }
  if constexpr (!has_score_mod(kClass) && has_tall_build(kHeadDim)) {
    if (plan.tall) {
      return launch_forward_as<T, ForwardFor<kHeadDim, true>>(params, mod_params, plan.splits,
                                                              launch);
    }
  }
  launch_forward_as<T, ForwardFor<kHeadDim, kClass>>(params, mod_params, plan.splits, launch);
}

}  // namespace fulmen::kernels::sm90

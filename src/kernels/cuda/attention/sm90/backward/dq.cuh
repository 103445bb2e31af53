// dq on Hopper, with no atomics.
//
// Algorithm. The forward kernel's walk, with three products. In its turn a warpgroup issues
// dQ += dS K for one block, then S = Q K^T and dP = dO V^T for the next; between turns it makes P
// from S and dS from both. The stream runs on across tiles.
//
// Shared memory. Q and dO for each warpgroup; a ring of K blocks and one of V blocks.
//
// Barriers. As in the forward kernel, except that a K block is held for one more turn.
#pragma once

#include "kernels/cuda/attention/backward_softmax.cuh"
#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/cuda/attention/sm90/backward/config.h"
#include "kernels/cuda/attention/sm90/mod_kv_block_iterator.cuh"
#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

template <ScoreClass kClass>
struct DqArguments {
  CUtensorMap q, dout, k, v;
  QueryWorkFor<kClass> work;
  cuda::QueryStatistics statistics;
  cuda::RowSink dq;
  cuda::SingleOption single_option;
};

template <typename T, BackwardConfig kConfig>
struct DqShared {
  static constexpr int kGroups = 2;
  static constexpr int kWarps = 4 * kGroups;
  using Block = SharedTile<T, kConfig.dq.keys, kConfig.head_dim>;

  GroupBuffers<SharedTile<T, kGroupRows, kConfig.head_dim>, kGroups, 1> q, dout;
  Block k[kConfig.dq.k_stages];
  Block v[kConfig.dq.v_stages];
  Optional<has_score_mod(kConfig.scores),
           cuda::ScoreMod<kConfig.dq.keys, false, kConfig.scores>[kWarps]>
      mod;

  QueryQueue queue;
  Pipeline<1> q_pipelines[kGroups], do_pipelines[kGroups];
  Pipeline<kConfig.dq.k_stages> k_pipeline;
  Pipeline<kConfig.dq.v_stages> v_pipeline;

  FULMEN_DEVICE void init_barriers(int cluster) {
    queue.pipeline.init(1, arrivals_of(kWarps) + 2);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      q_pipelines[group].init(1, arrivals_of(4));
      do_pipelines[group].init(1, arrivals_of(4));
    }
    k_pipeline.init(1, kWarps * cluster);
    v_pipeline.init(1, kWarps * cluster);
  }
};

template <typename T, BackwardConfig kConfig>
class DqConsumer {
 public:
  using Shared = DqShared<T, kConfig>;

  FULMEN_DEVICE DqConsumer(const DqArguments<kConfig.scores>& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        queries_(shared.q_pipelines[warp / 4]),
        douts_(shared.do_pipelines[warp / 4]),
        keys_(shared.k_pipeline),
        values_(shared.v_pipeline),
        ping_pong_(warp / 4) {}

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    dq_.clear();
    ping_pong_.wait();
    issue_scores(keys_, true, true);
    end_turn(true, true);
    differentiate(true);

    for (;;) {
      if constexpr (has_single_options(kConfig.scores) && !kDpTurn) run_unmasked();
      // After the last tile, the products of a block that doesn't exist are issued and ignored.
      const bool first = iterator_.last();
      bool more = true;
      if (first) {
        more = open_tile(tiles_.next());
      } else {
        iterator_.advance();
      }
      issue_dq();
      issue_scores(keys_.next(), first, more);
      if (kDpTurn) ping_pong_.pass();
      // dP takes the registers of dS.
      wgmma_wait<1>(dq_, dscores_);
      keys_.release_to_cluster(arguments_.work.cluster());
      if (!kDpTurn) end_turn(first, more);
      if (first) close_tile();
      if (!more) break;
      differentiate(first);
    }
    wgmma_wait<0>(scores_, dprobs_);
  }

 private:
  static constexpr int kKeys = kConfig.dq.keys;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr bool kDpTurn = kConfig.dq.dp_turn;

  FULMEN_DEVICE bool open_tile(const QueryQueue::Reader& cursor) {
    const QueryTile& tile = shared_.queue.wait(cursor);
    if constexpr (has_score_mod(kConfig.scores)) {
      if (!iterator_.open(arguments_.work, tile, warp_, shared_.mod[warp_])) return false;
    } else {
      if (!iterator_.open(tile, warp_)) return false;
    }
    const cuda::QueryStatistics& statistics = arguments_.statistics;
    const std::int64_t start = statistics.rows.start(
        tile.head, statistics.rows.first_block(arguments_.work.problem, tile.sequence, tile.index));
    rows_.read(statistics, start, tile.row + warp_ * 16, tile.sequence.q_len);
    return true;
  }

  /// Takes the next blocks, as far as they hide nothing, in a loop for the call's one option.
  FULMEN_DEVICE void run_unmasked() {
    if (arguments_.single_option == cuda::SingleOption::kNone) return;
    int blocks = iterator_.unmasked_run(shared_.queue.at(tiles_), warp_);
    if (blocks <= 0) return;
    const bool huge = rows_.any_huge();
    cuda::with_single_mod<T>(
        arguments_.single_option, shared_.mod[warp_], arguments_.work.mod_params,
        iterator_.place_below(), [&](auto change) {
#pragma unroll 1
          for (; blocks > 0; --blocks) {
            iterator_.step_down();
            issue_dq();
            issue_scores(keys_.next(), false, true);
            wgmma_wait<1>(dq_, dscores_);
            keys_.release_to_cluster(1);
            issue_dprobs(false, true);
            ping_pong_.pass();
            const auto dropped = change.dropped(iterator_.place());
            wgmma_wait<1>(scores_);
            change.begin_gradients(scores_, iterator_.place(), rows_.lse, huge);
            hold(scores_);
            wgmma_wait<0>(dprobs_);
            values_.release_to_cluster(1);
            change.end_gradients(scores_, dprobs_, dropped, rows_.lse, rows_.delta, dscores_);
          }
        });
  }

  /// Starts a turn with dq += dS K.
  FULMEN_DEVICE void issue_dq() {
    ping_pong_.wait();
    wgmma_fence(dq_, dscores_);
    multiply(dq_, dscores_, columns_of(shared_.k[keys_.stage()]), Sum::kAdd);
    wgmma_commit();
  }

  /// scores = Q K^T
  FULMEN_DEVICE void issue_scores(const Cursor<kConfig.dq.k_stages>& keys, bool first, bool real) {
    if (first && real) queries_.wait_full();
    if (real) keys.wait_full();
    issue(scores_, shared_.q.tiles[warp_ / 4][0], shared_.k[keys.stage()]);
  }

  /// dprobs = dO V^T
  FULMEN_DEVICE void issue_dprobs(bool first, bool real) {
    if (first && real) douts_.wait_full();
    if (real) values_.wait_full();
    issue(dprobs_, shared_.dout.tiles[warp_ / 4][0], shared_.v[values_.stage()]);
  }

  template <typename Rows>
  FULMEN_DEVICE void issue(Accumulator<kKeys>& result, const Rows& rows,
                           const typename Shared::Block& block) {
    wgmma_fence(result);
    multiply(result, rows_of(rows), rows_of(block), Sum::kReplace);
    wgmma_commit();
  }

  FULMEN_DEVICE void end_turn(bool first, bool real) {
    if (!kDpTurn) issue_dprobs(first, real);
    ping_pong_.pass();
    if constexpr (has_score_mod(kConfig.scores) && !kDpTurn) {
      dropped_ = shared_.mod[warp_].dropped(arguments_.work.mod_params, iterator_.place());
    }
    if (!kDpTurn) wgmma_wait<1>(scores_);
  }

  /// Makes the block's dS.
  FULMEN_DEVICE void differentiate(bool first) {
    const bool careful = rows_.any_huge() || iterator_.masked();
    const auto hide = [&](Accumulator<kKeys>& scores) {
      if (!has_score_mod(kConfig.scores) || iterator_.masked())
        iterator_.mask(scores, shared_.queue.at(tiles_), warp_);
    };
    if (kDpTurn) wgmma_wait<0>(scores_);
    if (iterator_.last()) queries_.release();
    if constexpr (has_score_mod(kConfig.scores)) {
      const ScoreModParams& mod_params = arguments_.work.mod_params;
      auto& mod = shared_.mod[warp_];
      if (kDpTurn) dropped_ = mod.dropped(mod_params, iterator_.place());
      mod.begin_gradients(mod_params, scores_, iterator_.place(), rows_.lse, careful, hide);
      if (kConfig.scores == ScoreClass::kLoaded) iterator_.fetch_next(mod_params, mod);
      await_dprobs(first);
      mod.end_gradients(mod_params, scores_, dprobs_, iterator_.place(), dropped_, rows_.lse,
                        rows_.delta, careful, hide, dscores_);
      if (kConfig.scores == ScoreClass::kAll) iterator_.fetch_next(mod_params, mod);
    } else {
      const float scale = arguments_.work.problem.scale;
      if (careful) {
        cuda::finalise_scores(scores_, scale);
        hide(scores_);
        cuda::recompute_final_probs(scores_, rows_.lse);
      } else {
        cuda::recompute_probs(scores_, scale, rows_.lse);
      }
      await_dprobs(first);
      cuda::score_gradients(dscores_, scores_, dprobs_, rows_.delta);
    }
  }

  FULMEN_DEVICE void await_dprobs(bool first) {
    hold(scores_);
    if constexpr (kDpTurn) {
      ping_pong_.wait();
      issue_dprobs(first, true);
      ping_pong_.pass();
    }
    wgmma_wait<0>(dprobs_);
    values_.release_to_cluster(arguments_.work.cluster());
    if (iterator_.last()) douts_.release();
  }

  FULMEN_DEVICE void close_tile() {
    const AttentionProblem& problem = arguments_.work.problem;
    float scale = problem.scale;
    if constexpr (has_arithmetic(kConfig.scores)) {
      const QueryTile& tile = shared_.queue.at(tiles_);
      const int kv_head = tile.head / (problem.heads / problem.kv_heads);
      scale =
          cuda::ResultFactors::of(problem, arguments_.work.mod_params, tile.index, kv_head).scores;
    }
    dq_.scale_rows({scale, scale});
    cuda::store_rows<T>(dq_, arguments_.dq,
                        warp_rows(shared_.queue.at(tiles_), warp_, arguments_.work.dense.splits()));
    tiles_.release();
    dq_.clear();
  }

  const DqArguments<kConfig.scores>& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.

  QueryQueue::Reader tiles_;
  Cursor<1> queries_, douts_;
  Cursor<kConfig.dq.k_stages> keys_;  ///< At the block in `dscores_`.
  Cursor<kConfig.dq.v_stages> values_;
  PingPong<Shared::kGroups> ping_pong_;

  KvBlockIteratorFor<kKeys, kConfig.scores> iterator_;
  cuda::RowStatistics rows_;
  cuda::DroppedScores<kKeys, false> dropped_;
  Accumulator<kKeys> scores_, dprobs_;
  Operand<T, kKeys> dscores_;
  Accumulator<kHeadDim> dq_;
};

/// One thread's whole job: announces the block's tiles one by one, and loads their Q and dO.
template <typename T, BackwardConfig kConfig>
FULMEN_DEVICE void schedule_and_load_rows(const DqArguments<kConfig.scores>& arguments,
                                          DqShared<T, kConfig>& shared) {
  const auto& work = arguments.work;
  for (int step = 0;; ++step) {
    const QueryTile tile = work.fetch(step, kConfig.dq.tile());
    shared.queue.push(step, tile);
    if (tile.blocks == 0) return;
    shared.q.load(work, tile, step, arguments.q, shared.q_pipelines);
    shared.dout.load(work, tile, step, arguments.dout, shared.do_pipelines);
  }
}

template <typename T, typename Named>
__global__ void __launch_bounds__(block_threads(2), 1)
    attention_dq_kernel(const __grid_constant__ DqArguments<Named::kConfig.scores> arguments) {
  constexpr BackwardConfig kConfig = Named::kConfig;
  auto& shared = dynamic_shared<DqShared<T, kConfig>>();
  const auto& work = arguments.work;
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers(work.cluster());
  publish_barriers(work.cluster() > 1);
  // In this order, so that the dk and dv kernel, which comes next, need not wait at its start.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    give_registers<producer_registers(2)>();
    if (!elect_one()) return;
    if (warp == 0) schedule_and_load_rows(arguments, shared);
    if (warp == 1) load_key_blocks(work, shared.queue, arguments.k, shared.k, shared.k_pipeline);
    if (warp == 2) load_key_blocks(work, shared.queue, arguments.v, shared.v, shared.v_pipeline);
  } else {
    take_registers<consumer_registers(2)>();
    DqConsumer<T, kConfig>(arguments, shared, warp - 4).run();
  }
}

}  // namespace fulmen::kernels::sm90

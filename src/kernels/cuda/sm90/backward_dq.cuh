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

#include "kernels/cuda/common/padded_rows.h"
#include "kernels/cuda/common/recompute.cuh"
#include "kernels/cuda/sm90/backward_config.h"
#include "kernels/cuda/sm90/launch.cuh"
#include "kernels/cuda/sm90/query_walk.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

struct DqArguments {
  CUtensorMap q, dout, k, v;
  QueryWork work;
  cuda::QueryStatistics statistics;
  cuda::RowSink dq;
};

template <typename T, BackwardConfig kConfig>
struct DqShared {
  static constexpr int kGroups = 2;
  static constexpr int kWarps = 4 * kGroups;
  using Block = SharedTile<T, kConfig.dq.keys, kConfig.head_dim>;

  GroupBuffers<SharedTile<T, kGroupRows, kConfig.head_dim>, kGroups, 1> q, dout;
  Block k[kConfig.dq.k_stages];
  Block v[kConfig.dq.v_stages];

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

  FULMEN_DEVICE DqConsumer(const DqArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        queries_(shared.q_pipelines[warp / 4]),
        douts_(shared.do_pipelines[warp / 4]),
        keys_(shared.k_pipeline),
        values_(shared.v_pipeline),
        turns_(warp / 4) {}

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    dq_.clear();
    turns_.wait();
    issue_scores(keys_, true, true);
    end_turn(true, true);
    differentiate(true);

    for (;;) {
      // After the last tile, the products of a block that doesn't exist are issued and ignored.
      const bool first = walk_.last();
      bool more = true;
      if (first) {
        more = open_tile(tiles_.next());
      } else {
        walk_.advance();
      }
      turns_.wait();
      begin_products(dq_, dscores_);
      multiply(dq_, dscores_, columns_of(shared_.k[keys_.stage()]), Sum::kAdd);
      commit_products();
      issue_scores(keys_.next(), first, more);
      if (kDpTurn) turns_.pass();
      // dP takes the registers of dS.
      wait_products<1>(dq_, dscores_);
      keys_.release_to_cluster(arguments_.work.cluster());
      if (!kDpTurn) end_turn(first, more);
      if (first) close_tile();
      if (!more) break;
      differentiate(first);
    }
    wait_products<0>(scores_, dweights_);
  }

 private:
  static constexpr int kKeys = kConfig.dq.keys;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr bool kDpTurn = kConfig.dq.dp_turn;

  FULMEN_DEVICE bool open_tile(const QueryQueue::Reader& cursor) {
    const QueryTile& tile = shared_.queue.wait(cursor);
    if (!walk_.open(tile, warp_)) return false;
    const cuda::QueryStatistics& statistics = arguments_.statistics;
    const std::int64_t start = statistics.rows.start(
        tile.head, statistics.rows.first_block(arguments_.work.problem, tile.sequence, tile.index));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.row + warp_ * 16 + cuda::fragment_row(cuda::lane_index(), half);
      const bool exists = row >= 0 && row < tile.sequence.q_len;
      lse_.values[half] = exists ? statistics.lse[start + cuda::lane_order(row)] : cuda::kInfinity;
      delta_.values[half] = exists ? statistics.delta[start + cuda::lane_order(row)] : 0.0F;
    }
    return true;
  }

  /// scores = Q K^T
  FULMEN_DEVICE void issue_scores(const Cursor<kConfig.dq.k_stages>& keys, bool first, bool real) {
    if (first && real) queries_.wait_full();
    if (real) keys.wait_full();
    issue(scores_, shared_.q.tiles[warp_ / 4][0], shared_.k[keys.stage()]);
  }

  /// dweights = dO V^T
  FULMEN_DEVICE void issue_dweights(bool first, bool real) {
    if (first && real) douts_.wait_full();
    if (real) values_.wait_full();
    issue(dweights_, shared_.dout.tiles[warp_ / 4][0], shared_.v[values_.stage()]);
  }

  template <typename Rows>
  FULMEN_DEVICE void issue(Accumulator<kKeys>& result, const Rows& rows,
                           const typename Shared::Block& block) {
    begin_products(result);
    multiply(result, rows_of(rows), rows_of(block), Sum::kReplace);
    commit_products();
  }

  FULMEN_DEVICE void end_turn(bool first, bool real) {
    if (!kDpTurn) issue_dweights(first, real);
    turns_.pass();
    if (!kDpTurn) wait_products<1>(scores_);
  }

  /// Makes the block's dS.
  FULMEN_DEVICE void differentiate(bool first) {
    const float scale = arguments_.work.problem.scale;
    const bool huge =
        cuda::any_lane(cuda::is_huge(lse_.values[0]) || cuda::is_huge(lse_.values[1]));
    if (kDpTurn) wait_products<0>(scores_);
    if (walk_.last()) queries_.release();
    if (walk_.masked() || huge) {
      cuda::finalise_scores(scores_, scale);
      walk_.mask(scores_, shared_.queue.at(tiles_), warp_);
      cuda::recompute_final_weights(scores_, lse_);
    } else {
      cuda::recompute_weights(scores_, scale, lse_);
    }
    hold(scores_);
    if constexpr (kDpTurn) {
      turns_.wait();
      issue_dweights(first, true);
      turns_.pass();
    }
    wait_products<0>(dweights_);
    values_.release_to_cluster(arguments_.work.cluster());
    if (walk_.last()) douts_.release();
    cuda::score_gradients(dscores_, scores_, dweights_, delta_);
  }

  FULMEN_DEVICE void close_tile() {
    const float scale = arguments_.work.problem.scale;
    dq_.scale_rows({scale, scale});
    cuda::store_rows<T>(dq_, arguments_.dq, warp_rows(shared_.queue.at(tiles_), warp_));
    tiles_.release();
    dq_.clear();
  }

  const DqArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.

  QueryQueue::Reader tiles_;
  Cursor<1> queries_, douts_;
  Cursor<kConfig.dq.k_stages> keys_;  ///< At the block in `dscores_`.
  Cursor<kConfig.dq.v_stages> values_;
  Turns<Shared::kGroups> turns_;

  KeyWalk<kKeys> walk_;
  cuda::RowValues lse_, delta_;
  Accumulator<kKeys> scores_, dweights_;
  Operand<T, kKeys> dscores_;
  Accumulator<kHeadDim> dq_;
};

/// One thread's whole job: announces the block's tiles one by one, and loads their Q and dO.
template <typename T, BackwardConfig kConfig>
FULMEN_DEVICE void schedule_and_load_rows(const DqArguments& arguments,
                                          DqShared<T, kConfig>& shared) {
  const QueryWork& work = arguments.work;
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
    attention_dq_kernel(const __grid_constant__ DqArguments arguments) {
  constexpr BackwardConfig kConfig = Named::kConfig;
  auto& shared = dynamic_shared<DqShared<T, kConfig>>();
  const QueryWork& work = arguments.work;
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

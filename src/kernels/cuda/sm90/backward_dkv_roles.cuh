// dk and dv for wide heads, where one gradient fills a warpgroup's registers. Both warpgroups have
// the same 64 keys, and each runs the forward kernel's loop of two products:
//
//   values:  S^T = K Q^T    ->  P^T                 ->  dV += P^T dO
//   keys:    dP^T = V dO^T  ->  dS^T, with that P^T ->  dK += dS^T Q
//
// P^T crosses through shared memory. Both hold it in the same layout, so a thread just reads what
// its twin wrote.
#pragma once

#include "kernels/cuda/sm90/backward_dkv_layout.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

enum class Role : bool { kValues, kKeys };

template <typename T, BackwardConfig kConfig, Role kRole>
class RoleConsumer {
 public:
  using Shared = DkvShared<T, kConfig>;

  FULMEN_DEVICE RoleConsumer(const DkvArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        held_(kValues ? shared.k_pipeline : shared.v_pipeline),
        scored_(scored_ring().pipeline),
        summed_(summed_ring().pipeline),
        handover_(shared.weight_pipeline),
        turns_(kValues ? 0 : 1) {}

  FULMEN_DEVICE void run() {
    if (!walk_.open(shared_.queue.wait(tiles_), warp_ * 16)) return;
    gradient_.clear();
    held_.wait_full();
    scored_.wait_full();
    turns_.wait();
    issue_scores();
    turns_.pass();
    make_factor();

    for (;;) {
      // After the last tile, the scores of a step that doesn't exist are made and ignored.
      const bool first = walk_.last();
      bool more = true;
      if (first) {
        more = walk_.open(shared_.queue.wait(tiles_.next()), warp_ * 16);
      } else {
        walk_.advance();
      }
      summed_.wait_full();
      turns_.wait();
      begin_products(gradient_, factor_);
      multiply(gradient_, factor_, columns_of(summed_ring().blocks[summed_.stage()]), Sum::kAdd);
      commit_products();
      if (first && more) held_.wait_full();
      if (more) scored_.wait_full();
      issue_scores();
      turns_.pass();
      wait_products<1>(gradient_, factor_);
      summed_.release();
      if (first) close_tile();
      if (!more) break;
      make_factor();
    }
    wait_products<0>(scores_);
  }

 private:
  static constexpr int kQueries = kConfig.dkv.queries;
  static constexpr bool kValues = kRole == Role::kValues;
  static constexpr int kScoredStages = kValues ? kConfig.dkv.q_stages : kConfig.dkv.do_stages;
  static constexpr int kSummedStages = kValues ? kConfig.dkv.do_stages : kConfig.dkv.q_stages;

  /// The blocks that the first product takes, and those that the second does.
  FULMEN_DEVICE auto scored_ring() const {
    if constexpr (kValues) {
      return shared_.q_ring();
    } else {
      return shared_.do_ring();
    }
  }
  FULMEN_DEVICE auto summed_ring() const {
    if constexpr (kValues) {
      return shared_.do_ring();
    } else {
      return shared_.q_ring();
    }
  }

  FULMEN_DEVICE void issue_scores() {
    begin_products(scores_);
    multiply(scores_, rows_of((kValues ? shared_.k : shared_.v)[held_.stage()]),
             rows_of(scored_ring().blocks[scored_.stage()]), Sum::kReplace);
    commit_products();
  }

  /// Makes the second product's left factor: P^T, or dS^T.
  FULMEN_DEVICE void make_factor() {
    const auto& statistics = scored_ring().statistics[scored_.stage()];
    auto& words = shared_.weights[handover_.stage()];
    const int thread = warp_ * 32 + cuda::lane_index();
    auto& pairs = factor_.pairs;
    if constexpr (kValues) {
      const bool careful = walk_.needs_care(statistics);
      handover_.wait_empty();
      await_scores();
      walk_.weigh(scores_, shared_.queue.at(tiles_), warp_ * 16, arguments_.tiles.problem().scale,
                  statistics, careful);
      factor_.round_from(scores_);
#pragma unroll
      for (int i = 0; i < factor_.kSize; i += 4) {
        words[i / 4][thread] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
      }
      handover_.full().arrive_as_warp();
      handover_.advance();
    } else {
      await_scores();
      handover_.wait_full();
#pragma unroll
      for (int i = 0; i < factor_.kSize; i += 4) {
        const uint4 word = words[i / 4][thread];
        pairs[i] = word.x, pairs[i + 1] = word.y, pairs[i + 2] = word.z, pairs[i + 3] = word.w;
      }
      cuda::score_gradients(factor_, factor_, scores_, cuda::ColumnValues{statistics});
      handover_.release();
    }
    scored_.release();
  }

  FULMEN_DEVICE void await_scores() {
    wait_products<0>(scores_);
    if (walk_.last()) held_.release();
  }

  FULMEN_DEVICE void close_tile() {
    const float scale = arguments_.tiles.problem().scale;
    if (!kValues) gradient_.scale_rows({scale, scale});
    store_key_gradient<T>(gradient_, kValues ? arguments_.dv : arguments_.dk,
                          shared_.queue.at(tiles_), warp_ * 16);
    tiles_.release();
  }

  const DkvArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< In the warpgroup.

  KeyQueue::Reader tiles_;
  Cursor<kConfig.dkv.k_stages> held_;  ///< K, or V.
  Cursor<kScoredStages> scored_;
  Cursor<kSummedStages> summed_;
  Cursor<Shared::kHandovers> handover_;
  Turns<2> turns_;

  QueryWalk<kQueries> walk_;
  Accumulator<kQueries> scores_;
  Operand<T, kQueries> factor_;
  Accumulator<kConfig.head_dim> gradient_;
};

}  // namespace fulmen::kernels::sm90

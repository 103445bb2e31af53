// dk and dv for wide heads, where one gradient fills a warpgroup's registers. Both warpgroups have
// the same 64 keys, and each runs the forward kernel's loop of two products:
//
//   values:  S^T = K Q^T    ->  P^T                 ->  dV += P^T dO
//   keys:    dP^T = V dO^T  ->  dS^T, with that P^T ->  dK += dS^T Q
//
// P^T crosses through shared memory. Both hold it in the same layout, so a thread just reads what
// its twin wrote. Under a softcap, what crosses is P^T times the cap's derivative.
#pragma once

#include "kernels/cuda/attention/sm90/backward/dkv_layout.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

enum class Role : bool { kValues, kKeys };

template <typename T, BackwardConfig kConfig, Role kRole>
class RoleConsumer {
 public:
  using Shared = DkvShared<T, kConfig>;
  using TileReader = typename Shared::Queue::Reader;

  FULMEN_DEVICE RoleConsumer(const DkvArguments<has_score_mod(kConfig.scores)>& arguments,
                             Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        held_(kValues ? shared.k_pipeline : shared.v_pipeline),
        scored_(scored_ring().pipeline),
        summed_(summed_ring().pipeline),
        handover_(shared.prob_pipeline),
        ping_pong_(kValues ? 0 : 1) {}

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    gradient_.clear();
    held_.wait_full();
    scored_.wait_full();
    ping_pong_.wait();
    issue_scores();
    ping_pong_.pass();
    make_operand();

    for (;;) {
      // After the last tile, the scores of a step that doesn't exist are made and ignored.
      const bool first = iterator_.last();
      bool more = true;
      if (first) {
        more = open_tile(tiles_.next());
      } else {
        iterator_.advance();
      }
      summed_.wait_full();
      ping_pong_.wait();
      wgmma_fence(gradient_, factor_);
      multiply(gradient_, factor_, columns_of(summed_ring().blocks[summed_.stage()]), Sum::kAdd);
      wgmma_commit();
      if (first && more) held_.wait_full();
      if (more) scored_.wait_full();
      issue_scores();
      ping_pong_.pass();
      wgmma_wait<1>(gradient_, factor_);
      summed_.release();
      if (first) close_tile();
      if (!more) break;
      make_operand();
    }
    wgmma_wait<0>(scores_);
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

  FULMEN_DEVICE auto& mod() const {
    if constexpr (kValues) {
      return shared_.mod[warp_];
    } else {
      return shared_.terms[warp_];
    }
  }

  FULMEN_DEVICE bool open_tile(const TileReader& cursor) {
    const auto& tile = shared_.queue.wait(cursor);
    if constexpr (has_score_mod(kConfig.scores)) {
      return iterator_.open(arguments_.work, tile, warp_ * 16, mod());
    } else {
      return iterator_.open(tile, warp_ * 16);
    }
  }

  FULMEN_DEVICE void issue_scores() {
    wgmma_fence(scores_);
    multiply(scores_, rows_of((kValues ? shared_.k : shared_.v)[held_.stage()]),
             rows_of(scored_ring().blocks[scored_.stage()]), Sum::kReplace);
    wgmma_commit();
  }

  /// Makes the second product's left factor: P^T, or dS^T.
  FULMEN_DEVICE void make_operand() requires(!has_score_mod(kConfig.scores)) {
    const auto& statistics = scored_ring().statistics[scored_.stage()];
    if constexpr (kValues) {
      const bool careful = iterator_.needs_care(statistics);
      handover_.wait_empty();
      await_scores();
      iterator_.to_probs(scores_, shared_.queue.at(tiles_), warp_ * 16,
                         arguments_.work.problem().scale, statistics, careful);
      factor_.round_from(scores_);
      give_probs();
    } else {
      await_scores();
      take_probs();
      cuda::score_gradients(factor_, factor_, scores_, cuda::ColumnValues{statistics});
      handover_.release();
    }
    scored_.release();
  }

  FULMEN_DEVICE void make_operand() requires(has_score_mod(kConfig.scores)) {
    const ScoreModParams& mod_params = arguments_.work.mod_params;
    const cuda::ColumnValues statistics{scored_ring().statistics[scored_.stage()]};
    const auto dropped = mod().dropped(mod_params, iterator_.place());
    await_scores();
    if constexpr (kValues) {
      Accumulator<kQueries> sloped;
      for (float& slope : sloped.values) slope = 1.0F;
      mod().recompute(
          mod_params, scores_, iterator_.place(), statistics,
          [&](Accumulator<kQueries>& scores) { iterator_.hide(scores); },
          [&](int i, float slope) { sloped[i] = slope; });
#pragma unroll
      for (int i = 0; i < sloped.kSize; ++i) sloped[i] *= scores_[i];
      factor_.round_from(sloped);
      handover_.wait_empty();
      give_probs();
      mod().drop(mod_params, scores_, dropped);
      factor_.round_from(scores_);
    } else {
      mod().centre(mod_params, scores_, dropped, statistics);
      mod().apply_q_scale(mod_params, scores_);
      take_probs();
      cuda::score_gradients(factor_, factor_, scores_, cuda::RowValues{});
      handover_.release();
    }
    scored_.release();
    iterator_.prepare_next(arguments_.work, mod());
  }

  FULMEN_DEVICE uint4& handed_over(int pair) const {
    return shared_.probs[handover_.stage()][pair / 4][warp_ * 32 + cuda::lane_index()];
  }

  FULMEN_DEVICE void give_probs() {
    const auto& pairs = factor_.pairs;
#pragma unroll
    for (int i = 0; i < factor_.kSize; i += 4) {
      handed_over(i) = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
    }
    handover_.full().arrive_as_warp();
    handover_.advance();
  }

  FULMEN_DEVICE void take_probs() {
    auto& pairs = factor_.pairs;
    handover_.wait_full();
#pragma unroll
    for (int i = 0; i < factor_.kSize; i += 4) {
      const uint4 word = handed_over(i);
      pairs[i] = word.x, pairs[i + 1] = word.y, pairs[i + 2] = word.z, pairs[i + 3] = word.w;
    }
  }

  FULMEN_DEVICE void await_scores() {
    wgmma_wait<0>(scores_);
    if (iterator_.last()) held_.release();
  }

  FULMEN_DEVICE void close_tile() {
    const cuda::ResultFactors factors = factors_of(arguments_.work, shared_.queue.at(tiles_));
    const float factor = kValues ? factors.values : factors.scores;
    if (!kValues || has_score_mod(kConfig.scores)) gradient_.scale_rows({factor, factor});
    store_key_gradient<T>(gradient_, kValues ? arguments_.dv : arguments_.dk,
                          shared_.queue.at(tiles_), warp_ * 16);
    tiles_.release();
  }

  const DkvArguments<has_score_mod(kConfig.scores)>& arguments_;
  Shared& shared_;
  int warp_;  ///< In the warpgroup.

  TileReader tiles_;
  Cursor<kConfig.dkv.k_stages> held_;  ///< K, or V.
  Cursor<kScoredStages> scored_;
  Cursor<kSummedStages> summed_;
  Cursor<Shared::kHandovers> handover_;
  PingPong<2> ping_pong_;

  typename Shared::Iterator iterator_;
  Accumulator<kQueries> scores_;
  Operand<T, kQueries> factor_;
  Accumulator<kConfig.head_dim> gradient_;
};

}  // namespace fulmen::kernels::sm90

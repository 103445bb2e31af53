// dk and dv with dq fused in. Each warpgroup takes 64 of the tile's keys.
//
// A step has two turns. In the first a warpgroup issues dP^T = V dO^T and dV += P^T dO, and then
// makes dS^T. In the second it issues S^T = K Q^T for the next step and dK += dS^T Q, and then
// makes the next P^T.
//
// Both warpgroups put dS^T into shared memory, the second turn also computes 64 x 64 of
// dQ = dS K over all 128 keys, and TMA adds that to the sums in global memory. The order of the
// turns tells group 1 that group 0 has written dS^T, and has read the old one. Two more named
// barriers tell group 0 the same of group 1.
#pragma once

#include "kernels/cuda/attention/sm90/backward/dkv_layout.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, BackwardConfig kConfig>
class FusedDqConsumer {
 public:
  using Shared = DkvShared<T, kConfig>;
  using TileReader = typename Shared::Queue::Reader;

  FULMEN_DEVICE FusedDqConsumer(const DkvArguments<has_score_mod(kConfig.scores)>& arguments,
                                Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        keys_(shared.k_pipeline),
        values_(shared.v_pipeline),
        queries_(shared.q_pipeline),
        douts_(shared.do_pipeline),
        ping_pong_(warp / 4) {}

  FULMEN_DEVICE void run() {
    if (!iterator_.open(shared_.queue.wait(tiles_), warp_ * 16)) return;
    dk_.clear();
    dv_.clear();
    signal_group_0(kScoresRead);
    keys_.wait_full();
    queries_.wait_full();
    ping_pong_.wait();
    issue_scores(keys_, queries_);
    ping_pong_.pass();
    to_probs<0>(tiles_, queries_);

    for (bool first = true, more = true; more;) {
      differentiate(first);

      // After the last tile, the scores of a step that doesn't exist are made and ignored.
      const std::int64_t dq_row = scratch_row();
      first = iterator_.last();
      const auto next_tile = first ? tiles_.next() : tiles_;
      const auto next_keys = first ? keys_.next() : keys_;
      if (first) {
        if (kConfig.drops) dv_.scale_rows({arguments_.dropout.factor, arguments_.dropout.factor});
        store_key_gradient<T>(dv_, arguments_.dv, tile(), warp_ * 16);
        more = iterator_.open(shared_.queue.wait(next_tile), warp_ * 16);
        if (more) next_keys.wait_full();
      } else {
        iterator_.advance();
      }
      if (more) queries_.next().wait_full();
      ping_pong_.wait();
      issue_scores(next_keys, queries_.next());
      issue_dk();
      issue_dq();
      ping_pong_.pass();
      // This waits for dK too, so that P can take the registers of dS.
      to_probs<1>(next_tile, queries_.next());
      wgmma_wait<1>(dk_, dscores_);
      queries_.release();
      add_dq(dq_row);
      if (first) close_tile();
    }
    wait_stores_read();
  }

 private:
  static constexpr int kQueries = kConfig.dkv.queries;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kScoresWritten = 3;
  static constexpr int kScoresRead = 4;
  static_assert(kQueries * kHeadDim == 2 * 64 * 64);

  FULMEN_DEVICE int group() const { return warp_ / 4; }
  FULMEN_DEVICE const KeyTile& tile() const { return shared_.queue.at(tiles_); }

  FULMEN_DEVICE void signal_group_0(int barrier) const {
    if (group() == 1) named_arrive(barrier, 2 * kWarpgroup);
  }
  FULMEN_DEVICE void await_group_1(int barrier) const {
    if (group() == 0) named_sync(barrier, 2 * kWarpgroup);
  }

  FULMEN_DEVICE std::int64_t scratch_row() const {
    return arguments_.statistics.rows.start(iterator_.steps().head,
                                            tile().scratch_block + iterator_.steps().block);
  }

  /// scores = K Q^T
  template <typename Keys, typename Queries>
  FULMEN_DEVICE void issue_scores(const Keys& keys, const Queries& queries) {
    wgmma_fence(scores_);
    multiply(scores_, rows_of(shared_.k[keys.stage()], group() * 64),
             rows_of(shared_.q[queries.stage()]), Sum::kReplace);
    wgmma_commit();
  }

  FULMEN_DEVICE void issue_dk() {
    wgmma_fence(dk_, dscores_);
    multiply(dk_, dscores_, columns_of(shared_.q[queries_.stage()]), Sum::kAdd);
    wgmma_commit();
  }

  /// The groups share a block's dq by rows or by columns, whichever it has 128 of.
  FULMEN_DEVICE void issue_dq() {
    await_group_1(kScoresWritten);
    wgmma_fence(dq_);
    multiply(dq_, columns_of(shared_.dscores[0], group() * (kQueries - 64)),
             columns_of(shared_.k[keys_.stage()], group() * (kHeadDim - 64)), Sum::kReplace);
    wgmma_commit();
  }

  /// Waits for the scores, with kPending later groups of products still running, and makes P^T.
  template <int kPending, typename Queries>
  FULMEN_DEVICE void to_probs(const TileReader& tile, const Queries& queries) {
    const auto& lse = shared_.lse[queries.stage()];
    const bool careful = iterator_.needs_care(lse);
    wgmma_wait<kPending>(scores_);
    iterator_.to_probs(scores_, shared_.queue.at(tile), warp_ * 16, arguments_.work.problem().scale,
                       lse, careful);
    probs_.round_from(scores_);
    hold(probs_);
  }

  /// Issues dP^T and dV, and waits for dP^T.
  FULMEN_DEVICE void first_turn(Operand<T, kQueries>& probs, Accumulator<kQueries>& dprobs) {
    const auto& dout = shared_.dout[douts_.stage()];
    if (kConfig.drops) hold(probs);
    ping_pong_.wait();
    wgmma_fence(dprobs, dv_, probs);
    multiply(dprobs, rows_of(shared_.v[values_.stage()], group() * 64), rows_of(dout),
             Sum::kReplace);
    wgmma_commit();
    multiply(dv_, probs, columns_of(dout), Sum::kAdd);
    wgmma_commit();
    ping_pong_.pass();

    wgmma_wait<1>(dprobs);
    if (iterator_.last()) values_.release();
  }

  /// The step's first turn, and dS^T.
  FULMEN_DEVICE void differentiate(bool first) {
    if (first) values_.wait_full();
    douts_.wait_full();
    const cuda::ColumnValues delta{shared_.delta[douts_.stage()]};
    if constexpr (kConfig.drops) {
      static_assert(kConfig.dkv.do_stages == 2, "the stage is the parity of the step");
      const auto dropped = shared_.cells[group()].take(warp_ % 4, douts_.stage());
      // The probabilities that dropout keeps borrow the registers of dS, which is rounded after dV.
      dscores_ = dropped.kept_of(probs_);
      first_turn(dscores_, scores_);
      dropped.clear_in(scores_);
#pragma unroll
      for (int i = 0; i < scores_.kSize; ++i) {
        const float2 probs = cuda::pair_of(probs_, i / 2);
        scores_[i] = (i % 2 == 0 ? probs.x : probs.y) *
                     fmaf(scores_[i], arguments_.dropout.factor, -delta(i));
      }
      hold(scores_);
      wgmma_wait<0>(dv_, dscores_);
      dscores_.round_from(scores_);
    } else {
      // dP^T borrows the registers of dQ, so that dS comes from P before its rounding.
      first_turn(probs_, dq_);
      cuda::score_gradients(dscores_, scores_, dq_, delta);
      hold(dscores_);
      wgmma_wait<0>(dv_, probs_);
    }
    douts_.release();
    await_group_1(kScoresRead);
    shared_.dscores[0].write(warp_ * 16, 0, dscores_);
    fence_shared_for_async();
    signal_group_0(kScoresWritten);
  }

  FULMEN_DEVICE void add_dq(std::int64_t scratch_row) {
    const int row = warp_ % 4 * 16 + group() * (kQueries - 64);
    float* sums =
        arguments_.dq_sums + (scratch_row + row) * kHeadDim + 16 * group() * (kHeadDim - 64);
    wgmma_wait<0>(dq_);
    signal_group_0(kScoresRead);
    shared_.dq_parts[warp_].add(dq_, sums);
  }

  FULMEN_DEVICE void close_tile() {
    keys_.release();
    const float scale = arguments_.work.problem().scale;
    dk_.scale_rows({scale, scale});
    store_key_gradient<T>(dk_, arguments_.dk, tile(), warp_ * 16);
    tiles_.release();
  }

  const DkvArguments<has_score_mod(kConfig.scores)>& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.

  TileReader tiles_;
  Cursor<kConfig.dkv.k_stages> keys_;
  Cursor<kConfig.dkv.v_stages> values_;
  Cursor<kConfig.dkv.q_stages> queries_;
  Cursor<kConfig.dkv.do_stages> douts_;
  PingPong<2> ping_pong_;
  static_assert(kConfig.dkv.k_stages > 1, "a tile's keys are held into the next tile's first step");

  QBlockIterator<kQueries> iterator_;
  Accumulator<kQueries> scores_;  ///< S^T and then P^T; with dropout, later dP^T.
  Operand<T, kQueries> probs_, dscores_;
  Accumulator<kHeadDim> dk_, dv_;
  Accumulator<64> dq_;
};

}  // namespace fulmen::kernels::sm90

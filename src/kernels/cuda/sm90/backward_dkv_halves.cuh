// dk and dv where a warpgroup has the registers for both: each takes 64 of the tile's keys.
//
// In its turn a warpgroup issues dK += dS^T Q and dV += P^T dO for one step, then S^T = K Q^T and
// dP^T = V dO^T for the next; between turns it makes P^T and dS^T. The stream runs on across tiles.
#pragma once

#include "kernels/cuda/sm90/backward_dkv_layout.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, BackwardConfig kConfig>
class HalvesConsumer {
 public:
  using Shared = DkvShared<T, kConfig>;

  FULMEN_DEVICE HalvesConsumer(const DkvArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        keys_(shared.k_pipeline),
        values_(shared.v_pipeline),
        queries_(shared.q_pipeline),
        douts_(shared.do_pipeline),
        turns_(warp / 4) {}

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    dk_.clear();
    dv_.clear();
    queries_.wait_full();
    douts_.wait_full();
    turns_.wait();
    issue(scores_, shared_.k[keys_.stage()], shared_.q[queries_.stage()]);
    issue(dweights_, shared_.v[values_.stage()], shared_.dout[douts_.stage()]);
    turns_.pass();
    wait_products<1>(scores_);
    differentiate();

    for (;;) {
      turns_.wait();
      begin_products(dk_, dv_, dscores_, weights_);
      multiply(dk_, dscores_, columns_of(shared_.q[queries_.stage()]), Sum::kAdd);
      multiply(dv_, weights_, columns_of(shared_.dout[douts_.stage()]), Sum::kAdd);
      commit_products();

      // After the last tile, the products of a step that doesn't exist are issued and ignored.
      const bool first = walk_.last();
      bool more = true;
      if (first) {
        more = open_tile(tiles_.next());
      } else {
        walk_.advance();
      }
      if (more) {
        queries_.next().wait_full();
        douts_.next().wait_full();
      }
      issue(scores_, shared_.k[keys_.stage()], shared_.q[queries_.next().stage()]);
      // dP takes the registers of P and dS.
      wait_products<1>(dk_, dv_, dscores_, weights_);
      issue(dweights_, shared_.v[values_.stage()], shared_.dout[douts_.next().stage()]);
      turns_.pass();
      queries_.release();
      douts_.release();
      wait_products<1>(scores_);
      if (first) close_tile();
      if (!more) break;
      differentiate();
    }
    wait_products<0>(scores_, dweights_);
  }

 private:
  static constexpr int kQueries = kConfig.dkv.queries;

  FULMEN_DEVICE const KeyTile& tile() const { return shared_.queue.at(tiles_); }

  FULMEN_DEVICE bool open_tile(const KeyQueue::Reader& cursor) {
    if (!walk_.open(shared_.queue.wait(cursor), warp_ * 16)) return false;
    keys_.wait_full();
    values_.wait_full();
    return true;
  }

  /// result = (the group's half of `held`) block^T
  FULMEN_DEVICE void issue(Accumulator<kQueries>& result, const typename Shared::Keys& held,
                           const typename Shared::Block& block) {
    begin_products(result);
    multiply(result, rows_of(held, warp_ / 4 * 64), rows_of(block), Sum::kReplace);
    commit_products();
  }

  /// Makes the step's P^T and dS^T.
  FULMEN_DEVICE void differentiate() {
    const auto& lse = shared_.lse[queries_.stage()];
    walk_.weigh(scores_, tile(), warp_ * 16, arguments_.tiles.problem().scale, lse,
                walk_.needs_care(lse));
    wait_products<0>(dweights_);
    if (walk_.last()) {
      keys_.release();
      values_.release();
    }
    cuda::score_gradients(dscores_, scores_, dweights_,
                          cuda::ColumnValues{shared_.delta[douts_.stage()]});
    weights_.round_from(scores_);
  }

  FULMEN_DEVICE void close_tile() {
    const float scale = arguments_.tiles.problem().scale;
    dk_.scale_rows({scale, scale});
    store_key_gradient<T>(dk_, arguments_.dk, tile(), warp_ * 16);
    store_key_gradient<T>(dv_, arguments_.dv, tile(), warp_ * 16);
    tiles_.release();
  }

  const DkvArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.

  KeyQueue::Reader tiles_;
  Cursor<kConfig.dkv.k_stages> keys_;
  Cursor<kConfig.dkv.v_stages> values_;
  Cursor<kConfig.dkv.q_stages> queries_;
  Cursor<kConfig.dkv.do_stages> douts_;
  Turns<2> turns_;

  QueryWalk<kQueries> walk_;
  Accumulator<kQueries> scores_, dweights_;
  Operand<T, kQueries> weights_, dscores_;
  Accumulator<kConfig.head_dim> dk_, dv_;
};

}  // namespace fulmen::kernels::sm90

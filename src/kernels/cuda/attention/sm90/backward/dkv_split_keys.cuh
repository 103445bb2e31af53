// dk and dv where a warpgroup has the registers for both: each takes 64 of the tile's keys.
//
// In its turn a warpgroup issues dK += dS^T Q and dV += P^T dO for one step, then S^T = K Q^T and
// dP^T = V dO^T for the next; between turns it makes P^T and dS^T. The stream runs on across tiles.
#pragma once

#include "kernels/cuda/attention/sm90/backward/dkv_layout.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, BackwardConfig kConfig>
class SplitKeysConsumer {
 public:
  using Shared = DkvShared<T, kConfig>;
  using TileReader = typename Shared::Queue::Reader;

  FULMEN_DEVICE SplitKeysConsumer(const DkvArguments<has_score_mod(kConfig.scores)>& arguments,
                                  Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        keys_(shared.k_pipeline),
        values_(shared.v_pipeline),
        queries_(shared.q_pipeline),
        douts_(shared.do_pipeline),
        dscore_ring_(shared.dscore_pipeline),
        ping_pong_(warp / 4) {}

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    dk_.clear();
    dv_.clear();
    queries_.wait_full();
    douts_.wait_full();
    ping_pong_.wait();
    issue(scores_, own_keys_, shared_.k[keys_.stage()], shared_.q[queries_.stage()]);
    issue(dprobs_, own_values_, shared_.v[values_.stage()], shared_.dout[douts_.stage()]);
    ping_pong_.pass();
    anticipate(queries_.stage());
    wgmma_wait<1>(scores_);
    differentiate();

    for (;;) {
      if constexpr (has_single_options(kConfig.scores)) run_unmasked();
      issue_gradients();

      // After the last tile, the products of a step that doesn't exist are issued and ignored.
      const bool first = iterator_.last();
      bool more = true;
      if (first) {
        more = open_tile(tiles_.next());
      } else {
        iterator_.advance();
      }
      if (more) {
        queries_.next().wait_full();
        douts_.next().wait_full();
      }
      issue(scores_, own_keys_, shared_.k[keys_.stage()], shared_.q[queries_.next().stage()]);
      anticipate(queries_.next().stage());
      end_turn();
      if (first) close_tile();
      if (!more) break;
      differentiate();
    }
    wgmma_wait<0>(scores_, dprobs_);
  }

 private:
  static constexpr int kQueries = kConfig.dkv.queries;
  static constexpr bool kHoldsKeys = kConfig.dkv.holds_keys;

  FULMEN_DEVICE const auto& tile() const { return shared_.queue.at(tiles_); }

  FULMEN_DEVICE bool open_tile(const TileReader& cursor) {
    const auto& tile = shared_.queue.wait(cursor);
    if constexpr (has_score_mod(kConfig.scores)) {
      if (!iterator_.open(arguments_.work, tile, warp_ * 16, shared_.mod[warp_])) return false;
    } else {
      if (!iterator_.open(tile, warp_ * 16)) return false;
    }
    keys_.wait_full();
    values_.wait_full();
    if constexpr (kHoldsKeys) {
      shared_.k[keys_.stage()].read(warp_ * 16, own_keys_);
      shared_.v[values_.stage()].read(warp_ * 16, own_values_);
    }
    return true;
  }

  /// Takes the next steps, as far as they hide nothing, in a loop for the call's one option.
  FULMEN_DEVICE void run_unmasked() {
    if (arguments_.single_option == cuda::SingleOption::kNone) return;
    const bool has_list =
        has_loads(kConfig.scores) && arguments_.single_option == cuda::SingleOption::kMask;
    int steps = iterator_.unmasked_run(warp_ / 4 * 64, has_list);
    if (steps <= 0) return;
    cuda::with_single_mod<T>(
        arguments_.single_option, shared_.mod[warp_], arguments_.work.mod_params,
        iterator_.place_above(), [&](auto change) {
#pragma unroll 1
          for (; steps > 0; --steps) {
            issue_gradients();
            iterator_.step_up();
            queries_.next().wait_full();
            douts_.next().wait_full();
            issue(scores_, own_keys_, shared_.k[keys_.stage()], shared_.q[queries_.next().stage()]);
            const cuda::ColumnValues lse{shared_.lse[queries_.next().stage()]};
            const bool huge = change.kMindsHuge && cuda::any_huge<kQueries>(lse.values);
            const auto dropped = change.dropped(iterator_.place());
            end_turn();
            change.begin_gradients(scores_, iterator_.place(), lse, huge);
            hold(scores_);
            wgmma_wait<0>(dprobs_);
            change.end_gradients(scores_, dprobs_, dropped, lse,
                                 cuda::ColumnValues{shared_.delta[douts_.stage()]}, dscores_);
            probs_.round_from(scores_);
          }
        });
    iterator_.look_ahead();
  }

  /// Hands dS^T to the warpgroup that computes dq, if there is one, and starts a turn.
  FULMEN_DEVICE void issue_gradients() {
    if constexpr (kConfig.dkv.has_dq_warpgroup()) {
      dscore_ring_.wait_empty();
      shared_.dscores[dscore_ring_.stage()].write(warp_ * 16, 0, dscores_);
      fence_shared_for_async();
      dscore_ring_.full().arrive_as_warp();
      dscore_ring_.advance();
    }
    ping_pong_.wait();
    wgmma_fence(dk_, dv_, dscores_, probs_);
    multiply(dk_, dscores_, columns_of(shared_.q[queries_.stage()]), Sum::kAdd);
    multiply(dv_, probs_, columns_of(shared_.dout[douts_.stage()]), Sum::kAdd);
    wgmma_commit();
  }

  /// Issues dP, which takes the registers of P and dS, moves on to its step, and waits for S.
  FULMEN_DEVICE void end_turn() {
    wgmma_wait<1>(dk_, dv_, dscores_, probs_);
    issue(dprobs_, own_values_, shared_.v[values_.stage()], shared_.dout[douts_.next().stage()]);
    ping_pong_.pass();
    queries_.release();
    douts_.release();
    wgmma_wait<1>(scores_);
  }

  /// result = (the group's half of `held`, which may also be in its `own` registers) block^T
  template <typename Own>
  FULMEN_DEVICE void issue(Accumulator<kQueries>& result, Own& own,
                           const typename Shared::Keys& held, const typename Shared::Block& block) {
    if constexpr (kHoldsKeys) {
      wgmma_fence(result, own);
      multiply(result, own, rows_of(block), Sum::kReplace);
    } else {
      wgmma_fence(result);
      multiply(result, rows_of(held, warp_ / 4 * 64), rows_of(block), Sum::kReplace);
    }
    wgmma_commit();
  }

  /// Does what needs no scores while they are on their way.
  FULMEN_DEVICE void anticipate(int stage) {
    if constexpr (has_score_mod(kConfig.scores)) {
      careful_ = cuda::any_huge<kQueries>(shared_.lse[stage]) || iterator_.masked();
      dropped_ = shared_.mod[warp_].dropped(arguments_.work.mod_params, iterator_.place());
    }
  }

  /// Makes the step's P^T and dS^T.
  FULMEN_DEVICE void differentiate() requires(!has_score_mod(kConfig.scores)) {
    const auto& lse = shared_.lse[queries_.stage()];
    iterator_.to_probs(scores_, tile(), warp_ * 16, arguments_.work.problem().scale, lse,
                       iterator_.needs_care(lse));
    await_dprobs();
    cuda::score_gradients(dscores_, scores_, dprobs_,
                          cuda::ColumnValues{shared_.delta[douts_.stage()]});
    probs_.round_from(scores_);
  }

  FULMEN_DEVICE void differentiate() requires(has_score_mod(kConfig.scores)) {
    const ScoreModParams& mod_params = arguments_.work.mod_params;
    auto& mod = shared_.mod[warp_];
    const cuda::ColumnValues lse{shared_.lse[queries_.stage()]};
    const auto hide = [&](Accumulator<kQueries>& scores) { iterator_.hide(scores); };
    mod.begin_gradients(mod_params, scores_, iterator_.place(), lse, careful_, hide);
    if (kConfig.scores == ScoreClass::kLoaded) iterator_.prepare_next(arguments_.work, mod);
    await_dprobs();
    mod.end_gradients(mod_params, scores_, dprobs_, iterator_.place(), dropped_, lse,
                      cuda::ColumnValues{shared_.delta[douts_.stage()]}, careful_, hide, dscores_);
    probs_.round_from(scores_);
    if (kConfig.scores != ScoreClass::kLoaded) iterator_.prepare_next(arguments_.work, mod);
  }

  FULMEN_DEVICE void await_dprobs() {
    wgmma_wait<0>(dprobs_);
    if (iterator_.last()) {
      keys_.release();
      values_.release();
    }
  }

  FULMEN_DEVICE void close_tile() {
    const cuda::ResultFactors factors = factors_of(arguments_.work, tile());
    dk_.scale_rows({factors.scores, factors.scores});
    if (has_arithmetic(kConfig.scores)) dv_.scale_rows({factors.values, factors.values});
    store_key_gradient<T>(dk_, arguments_.dk, tile(), warp_ * 16);
    store_key_gradient<T>(dv_, arguments_.dv, tile(), warp_ * 16);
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
  Cursor<kConfig.dkv.dscore_stages> dscore_ring_;
  PingPong<2> ping_pong_;
  Optional<kHoldsKeys, Operand<T, kConfig.head_dim>> own_keys_, own_values_;

  typename Shared::Iterator iterator_;
  bool careful_;
  cuda::DroppedScores<kQueries, true> dropped_;
  Accumulator<kQueries> scores_, dprobs_;
  Operand<T, kQueries> probs_, dscores_;
  Accumulator<kConfig.head_dim> dk_, dv_;
};

}  // namespace fulmen::kernels::sm90

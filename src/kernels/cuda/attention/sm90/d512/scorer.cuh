// The warpgroup that computes scores, and makes of them the adders' left factor: P, or dS.
#pragma once

#include "kernels/cuda/attention/sm90/d512/layout.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90::d512 {

template <typename T, Config kConfig>
class Scorer {
 public:
  FULMEN_DEVICE Scorer(const ArgumentsFor<kConfig>& arguments, Shared<T, kConfig>& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        held_(shared.held_pipeline),
        next_(shared.scored_pipeline),
        oldest_(shared.scored_pipeline),
        statistics_(shared.statistics_pipeline),
        factors_(shared.factor_pipeline) {}

  FULMEN_DEVICE void run() {
    for (; open_tile(); tiles_.release()) {
#pragma unroll 1
      for (bool first = true; step_.left > 0; step_ = next_step(), first = false) {
        issue_products();
        // Only now do the adders get the step before. Their products then fill the time that this
        // step's arithmetic takes, instead of running beside its products and ending with them.
        if (!first) hand_over();
        await_products();
        make_operand();
      }
      close_tile();
    }
  }

 private:
  static constexpr bool kForward = kConfig.result == Result::kOut;
  static constexpr bool kWithDp = kConfig.products() == 2;
  static constexpr bool kHoldsKeys = kConfig.holds_keys();
  static constexpr int kInRegisters = kConfig.register_slices;

  FULMEN_DEVICE const Tile& tile() const { return shared_.queue.at(tiles_); }

  FULMEN_DEVICE int warp_row() const { return tile().row + 16 * warp_; }
  FULMEN_DEVICE cuda::Step next_step() const { return cuda::uniform(tile().steps.after(step_)); }

  // For a score_mod build.
  FULMEN_DEVICE const ScoreModParams& mod_params() const { return arguments_.side.work.mod_params; }
  FULMEN_DEVICE auto& mod() const { return shared_.mod[warp_]; }
  FULMEN_DEVICE cuda::ScorePlace place() const {
    return cuda::place_in<kHoldsKeys>(step_, warp_row());
  }

  FULMEN_DEVICE void enter(const cuda::Step& step, bool new_head) const {
    if (new_head) {
      mod().open(arguments_.side.problem(), mod_params(), tile().sequence, tile().index, step.head);
    }
    mod().fetch(mod_params(), cuda::place_in<kHoldsKeys>(step, warp_row()));
  }

  /// Returns false when the tile ends the work.
  FULMEN_DEVICE bool open_tile() {
    step_ = cuda::uniform(shared_.queue.wait(tiles_).steps);
    if (step_.left == 0) return false;
    if constexpr (kConfig.score_mod) enter(step_, true);
    if constexpr (kForward) softmax_ = {};
    if constexpr (kConfig.result == Result::kDq) read_row_statistics();
    if constexpr (kInRegisters > 0) {
#pragma unroll
      for (auto& slice : kept_) {
        next_.wait_full();
        shared_.scored[next_.stage()].read(16 * warp_, slice);
        next_.advance();
        // The arrival alone would not wait for these reads, and TMA would overtake them.
        fence_shared_for_async();
        __syncwarp();
        release_slice();
      }
    }
    held_.wait_full();
    return true;
  }

  FULMEN_DEVICE void read_row_statistics() {
    const cuda::QueryStatistics& all = arguments_.statistics;
    rows_.read(all, all.rows.start(tile().result.head, tile().scratch_block), warp_row(),
               tile().sequence.q_len);
  }

  FULMEN_DEVICE void release_slice() { oldest_.release_to_cluster(arguments_.side.cluster()); }

  /// result (+)= left times the ring's next slice. The slice before, if any, is then given back.
  template <typename Left>
  FULMEN_DEVICE void issue_slice(Accumulator<kRows>& result, const Left& left, Sum sum,
                                 bool follows) {
    next_.wait_full();
    wgmma_fence();
    multiply(result, left, rows_of(shared_.scored[next_.stage()]), sum);
    wgmma_commit();
    next_.advance();
    if (follows) {
      wgmma_wait<1>();
      release_slice();
    }
  }

  /// S, then dP.
  FULMEN_DEVICE void issue_products() {
    if constexpr (kWithDp) define_before_loop(dprobs_);
    hold(scores_);
    if constexpr (kWithDp) hold(dprobs_);
    if constexpr (kInRegisters > 0) {
#pragma unroll
      for (int i = 0; i < kInRegisters; ++i) issue_slice(scores_, kept_[i], Sum{i > 0}, i > 0);
    } else {
      issue_slice(scores_, rows_of(shared_.held[0]), Sum::kReplace, false);
    }
#pragma unroll 1
    for (int i = max(int{kInRegisters}, 1); i < arguments_.held[0].slices; ++i) {
      issue_slice(scores_, rows_of(shared_.held[i - kInRegisters]), Sum::kAdd, true);
    }
    if constexpr (kWithDp) {
      int i = 0;
#pragma unroll 1
      do {
        issue_slice(dprobs_, rows_of(shared_.held[kMostSlices - kInRegisters + i]), Sum{i > 0},
                    true);
      } while (++i < arguments_.held[1].slices);
    }
  }

  FULMEN_DEVICE void await_products() {
    wgmma_wait<0>(scores_);
    if constexpr (kWithDp) hold(dprobs_);
    release_slice();
    if (step_.left == 1) held_.release();
  }

  /// Whether the sequence hides any of the warp's scores.
  FULMEN_DEVICE bool masked() const {
    const cuda::HeldView<kHoldsKeys> view(tile().sequence, {warp_row(), warp_row() + 16});
    return cuda::any_lane(!view.meets_all(step_.first, kRows));
  }

  FULMEN_DEVICE void hide(Accumulator<kRows>& scores) const {
    cuda::HeldView<kHoldsKeys>::hide(scores, tile().sequence, warp_row(), step_.first);
  }

  /// Makes P against the softmax's reference, and gives what the output so far must be scaled by.
  FULMEN_DEVICE float2 to_probs(Operand<T, kRows>& probs) {
    float scale = arguments_.side.problem().scale;
    if constexpr (kConfig.score_mod) scale = mod().apply(mod_params(), scores_, place());
    Accumulator<8> output{{1.0F, 1.0F, 1.0F, 1.0F}};
    if (masked() || !softmax_.try_probs(scores_, scale * cuda::kLog2E, probs)) {
      cuda::finalise_scores(scores_, scale);
      hide(scores_);
      softmax_.rebase(scores_, probs, output);
    }
    if constexpr (kConfig.score_mod) mod().drop(mod_params(), probs, place());
    return {output[0], output[2]};
  }

  /// Makes P from the LSE, and from it dS if the result needs that.
  template <typename Values>
  FULMEN_DEVICE void recompute(Operand<T, kRows>& factor, Values lse, Values delta,
                               bool huge) requires(!kConfig.score_mod) {
    const float scale = arguments_.side.problem().scale;
    if (masked() || huge) {
      cuda::finalise_scores(scores_, scale);
      hide(scores_);
      cuda::recompute_final_probs(scores_, lse);
    } else {
      cuda::recompute_probs(scores_, scale, lse);
    }
    if constexpr (kWithDp) {
      cuda::score_gradients(factor, scores_, dprobs_, delta);
    } else {
      factor.round_from(scores_);
    }
  }

  template <typename Values>
  FULMEN_DEVICE void recompute(Operand<T, kRows>& factor, Values lse, Values delta,
                               bool /*huge*/) requires(kConfig.score_mod) {
    const auto hide_unseen = [&](Accumulator<kRows>& scores) {
      if (masked()) hide(scores);
    };
    if constexpr (kWithDp) {
      mod().differentiate(mod_params(), scores_, dprobs_, place(),
                          mod().dropped(mod_params(), place()), lse, delta, hide_unseen);
      factor.round_from(dprobs_);
    } else {
      mod().recompute(mod_params(), scores_, place(), lse, hide_unseen, [](int, float) {});
      factor.round_from(scores_);
      mod().drop(mod_params(), factor, place());
    }
  }

  FULMEN_DEVICE void make_operand() {
    Operand<T, kRows> factor;
    if constexpr (kForward) {
      const float2 rescale = to_probs(factor);
      factors_.wait_empty();
      shared_.rescales[factors_.stage()].own() = rescale;
    } else if constexpr (kConfig.holds_keys()) {
      statistics_.wait_full();
      const auto& [lse, delta] = shared_.statistics[statistics_.stage()];
      recompute(factor, cuda::ColumnValues{lse}, cuda::ColumnValues{delta},
                cuda::any_huge<kRows>(lse));
      statistics_.release();
      factors_.wait_empty();
    } else {
      recompute(factor, rows_.lse, rows_.delta, rows_.any_huge());
      factors_.wait_empty();
    }
    shared_.factors[factors_.stage()].write(16 * warp_, 0, factor);
    fence_shared_for_async();
    if constexpr (kConfig.score_mod) {
      const cuda::Step next = next_step();
      if (next.left > 0) enter(next, next.head != step_.head);
    }
  }

  FULMEN_DEVICE void hand_over() {
    factors_.full().arrive_as_warp();
    factors_.advance();
  }

  FULMEN_DEVICE void close_tile() {
    if constexpr (kForward) {
      float normaliser[2], lse[2];
      softmax_.finish(normaliser, lse);
      cuda::add_sink(cuda::sink_of(arguments_.sinks, arguments_.side.problem(), tile().index,
                                   tile().result.head),
                     normaliser, lse);
      const float factor = tile().factors.values;
      shared_.normalisers[factors_.stage()].own() = {normaliser[0] * factor,
                                                     normaliser[1] * factor};
      cuda::store_lse(lse, arguments_.lse, tile().result_rows(warp_));
    }
    hand_over();
  }

  const ArgumentsFor<kConfig>& arguments_;
  Shared<T, kConfig>& shared_;
  int warp_;

  Queue::Reader tiles_;
  Cursor<1> held_;
  Cursor<kConfig.scored_stages> next_, oldest_;  ///< Of the slices to multiply, and to give back.
  Cursor<Shared<T, kConfig>::kStatisticsStages> statistics_;
  Cursor<Shared<T, kConfig>::kHandovers> factors_;
  cuda::Step step_;

  Optional<(kInRegisters > 0), Operand<T, kSliceColumns>[max(int{kInRegisters}, 1)]> kept_;
  Accumulator<kRows> scores_, dprobs_;
  cuda::OnlineSoftmax softmax_;
  cuda::RowStatistics rows_;
};

}  // namespace fulmen::kernels::sm90::d512

// The forward kernel's computing warpgroups.
#pragma once

#include "kernels/cuda/attention/sm90/forward/layout.cuh"
#include "kernels/cuda/attention/sm90/forward/mainloop.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, ForwardConfig kConfig>
class ForwardConsumer
    : public ForwardMainloop<ForwardConsumer<T, kConfig>, kConfig, ForwardArguments<kConfig.scores>,
                             ForwardShared<T, kConfig>,
                             KvBlockIteratorFor<kConfig.keys, kConfig.scores>,
                             Operand<T, kConfig.keys>> {
  using Stream = typename ForwardConsumer::ForwardMainloop;
  friend Stream;

 public:
  using Stream::Stream;

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    Stream::start();
    do {
      if constexpr (has_score_mod(kConfig.scores)) {
        // The score modifier is long, so the instruction cache gets only one copy of it.
        for (;; Stream::next_block()) {
          weigh_block();
          if constexpr (has_single_options(kConfig.scores)) run_plainly();
          if (walk_.last()) break;
        }
      } else {
        weigh_block();
        while (!walk_.last()) {
          Stream::next_block();
          weigh_block();
        }
      }
    } while (Stream::next_tile());
    Stream::finish();
  }

 private:
  using Stream::arguments_, Stream::shared_, Stream::warp_, Stream::tiles_, Stream::tile;
  using Stream::walk_, Stream::started_, Stream::scores_, Stream::probs_, Stream::output_;

  FULMEN_DEVICE bool open_tile(const QueryQueue::Reader& cursor) {
    const QueryTile& tile = shared_.queue.wait(cursor);
    if constexpr (has_score_mod(kConfig.scores)) {
      return walk_.open(arguments_.work, tile, warp_, shared_.mod[warp_]);
    } else {
      return walk_.open(tile, warp_);
    }
  }

  /// Takes the next blocks, as far as they hide nothing, in a loop for the call's one option.
  FULMEN_DEVICE void run_plainly() {
    if (arguments_.sole == cuda::SingleOption::kNone) return;
    int blocks = walk_.plain_run(tile(), warp_);
    if (blocks <= 0) return;
    started_ = true;
    cuda::with_single_mod<T>(arguments_.sole, shared_.mod[warp_], arguments_.work.mod_params,
                             walk_.place_below(), [&](auto change) {
#pragma unroll 1
                               for (; blocks > 0; --blocks) {
                                 Stream::template next_block</*kPlain=*/true>();
                                 const auto dropped = change.dropped(walk_.place());
                                 Stream::template await_scores</*kPlain=*/true>();
                                 const float scale = change.apply(scores_, walk_.place());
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
  FULMEN_DEVICE void weigh_block() requires(!has_score_mod(kConfig.scores)) {
    Stream::await_scores();
    if (walk_.seen()) weigh(arguments_.work.problem.scale, false);
  }

  FULMEN_DEVICE void weigh_block() requires(has_score_mod(kConfig.scores)) {
    const ScoreModParams& mod_params = arguments_.work.mod_params;
    auto& mod = shared_.mod[warp_];
    const auto dropped = mod.dropped(mod_params, walk_.place());
    const bool rising = mod.rises(mod_params, walk_.place(), has_loads(kConfig.scores));
    Stream::await_scores();
    float scale = 1.0F;
    if (walk_.seen()) {
      scale = mod.apply(mod_params, scores_, walk_.place());
    } else {
      mod.skip();
    }
    walk_.fetch_next(mod_params, mod);
    if (!walk_.seen()) return;
    weigh(scale, rising);
    mod.drop(mod_params, probs_, dropped);
  }

  FULMEN_DEVICE void weigh(float scale, bool rising) {
    if (started_ && !rising && !walk_.masked() &&
        softmax_.try_probs(scores_, scale * cuda::kLog2E, probs_)) {
      return;
    }
    cuda::finalise_scores(scores_, scale);
    if (walk_.masked()) walk_.mask(scores_, tile(), warp_);
    softmax_.rebase(scores_, probs_, output_);
    started_ = true;
  }

  /// Stores the warp's rows of the output and the LSE, and starts afresh.
  FULMEN_DEVICE void close_tile() {
    float factor[2], lse[2];
    softmax_.finish(factor, lse);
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

    const cuda::RowPlace place = warp_rows(tile(), warp_);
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
        store_tile(buffer, arguments_.out_map, place, column, Reuse::kNone);
      }
    }
  }

  cuda::OnlineSoftmax softmax_;
};

}  // namespace fulmen::kernels::sm90

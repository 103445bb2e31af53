// The FP8 forward kernel's computing warpgroups.
#pragma once

#include "kernels/cuda/attention/score_mod/head_values.cuh"
#include "kernels/cuda/attention/sm90/forward/mainloop.cuh"
#include "kernels/cuda/attention/sm90/fp8/layout.cuh"
#include "kernels/cuda/attention/sm90/fp8/softmax.cuh"

namespace fulmen::kernels::sm90::fp8 {

template <Config kConfig>
class Consumer : public ForwardMainloop<Consumer<kConfig>, kConfig, Arguments, Shared<kConfig>,
                                        KvBlockIterator<kConfig.keys>, Probs<kConfig.keys>> {
  using Stream = typename Consumer::ForwardMainloop;
  friend Stream;

 public:
  using Stream::Stream;

  FULMEN_DEVICE void run() {
    if (!open_tile(tiles_)) return;
    Stream::start();
    do {
      weigh_block(/*deposits=*/false);
      int blocks = 0;
      while (!walk_.last()) {
        Stream::next_block();
        const bool due = ++blocks == kDepositKeys / kKeys;
        if (due) blocks = 0;
        weigh_block(due);
      }
    } while (Stream::next_tile());
    Stream::finish();
  }

 private:
  using Stream::arguments_, Stream::shared_, Stream::warp_, Stream::tiles_, Stream::tile;
  using Stream::walk_, Stream::started_, Stream::scores_, Stream::probs_, Stream::output_;

  static constexpr int kKeys = kConfig.keys;
  static constexpr int kHeadDim = kConfig.head_dim;

  FULMEN_DEVICE const HeadNumbers& head() const { return shared_.heads[tiles_.stage()]; }

  FULMEN_DEVICE bool open_tile(const QueryQueue::Reader& cursor) {
    return walk_.open(shared_.queue.wait(cursor), warp_);
  }

  FULMEN_DEVICE void add_values(const typename Shared<kConfig>::ValueBlock& values) {
    add_weighted(output_, probs_, values);
  }

  /// Turns the block's scores into probabilities.
  FULMEN_DEVICE void weigh_block(bool deposits) {
    const float scale = head().score_scale;
    Stream::await_scores();
    // Any earlier, while the scores are running, and ptxas serialises the products.
    if (deposits) promoted_.deposit(output_, shared_.out[warp_]);
    if (!walk_.seen()) return;

    if (started_ && !walk_.masked() &&
        softmax_.try_probs(scores_, scale * cuda::kLog2E, deposits, probs_)) {
      return;
    }
    cuda::finalise_scores(scores_, scale);
    if (walk_.masked()) walk_.mask(scores_, tile(), warp_);
    float factor[2];
    softmax_.rebase(scores_, deposits, probs_, factor);
    if (started_) output_.scale_rows(factor);
    promoted_.scale_rows(factor);
    started_ = true;
  }

  /// Stores the warp's rows of the output and the LSE, and starts afresh.
  FULMEN_DEVICE void close_tile() {
    float factor[2], lse[2];
    softmax_.finish(factor, lse);
    cuda::add_sink(head().sink, factor, lse);
    factor[0] *= head().value_scale;
    factor[1] *= head().value_scale;
    promoted_.withdraw(output_, shared_.out[warp_]);
    output_.scale_rows(factor);

    const cuda::RowPlace place = warp_rows(tile(), warp_);
    if (arguments_.out_by_tma) {
      const MapPlace start = query_place(arguments_.work.problem, tile().sequence, place.head);
      store_by_tma(start.below(tile().row + warp_ * 16), place.rows);
    } else {
      cuda::store_rows<__nv_bfloat16>(output_, arguments_.out, place);
    }
    cuda::store_lse(lse, arguments_.lse, place);

    tiles_.release();
    output_.clear();
    softmax_ = {};
    started_ = false;
  }

  FULMEN_DEVICE void store_by_tma(MapPlace place, int rows) {
    auto& buffer = shared_.out[warp_];
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 64) {
      Operand<__nv_bfloat16, 64> rounded;
      rounded.round_from(output_, column);
      buffer.write(0, column, rounded);
    }
    fence_shared_for_async();
    __syncwarp();
    if (rows > 0 && cuda::lane_index() == 0) {
      store_tile(buffer, arguments_.out_map, place, 0, Reuse::kNone);
    }
  }

  PromotedAccumulator<kHeadDim> promoted_;
  Softmax<kKeys> softmax_;
};

}  // namespace fulmen::kernels::sm90::fp8

// A warp's way through the blocks of keys of its tiles, which the 16-bit and the FP8 forward kernel
// share. kernel.cuh describes it.
#pragma once

#include "kernels/cuda/attention/sm90/kv_block_iterator.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

/// For the rings that a ForwardMainloop empties. The loaders of K and V read the queue too.
template <typename Shared>
FULMEN_DEVICE void init_mainloop_barriers(Shared& shared, int cluster) {
  shared.queue.pipeline.init(1, arrivals_of(Shared::kWarps) + 2);
#pragma unroll
  for (int group = 0; group < Shared::kWarps / 4; ++group)
    shared.q_pipelines[group].init(1, arrivals_of(4));
  shared.k_pipeline.init(1, Shared::kWarps * cluster);
  shared.v_pipeline.init(1, Shared::kWarps * cluster);
}

/// Consumer derives from this, and has:
/// - open_tile(cursor), which moves `iterator_` to a tile's first block or returns false;
/// - add_values(block), which issues output += probabilities V;
/// - close_tile(), which stores the output and clears it.
template <typename Consumer, auto kConfig, typename Arguments, typename Shared, typename Iterator,
          typename Probs>
class ForwardMainloop {
 public:
  FULMEN_DEVICE ForwardMainloop(const Arguments& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        tiles_(shared.queue.pipeline),
        queries_(shared.q_pipelines[warp / 4]),
        keys_(shared.k_pipeline),
        values_(shared.v_pipeline),
        ping_pong_(warp / 4) {}

 protected:
  /// Issues the first scores of the first tile, which is open.
  FULMEN_DEVICE void start() {
    output_.clear();
    queries_.wait_full();
    ping_pong_.wait();
    issue_scores();
  }

  /// Closes a tile whose last probabilities are made, and returns whether there is another. That
  /// one's first scores run while this one's output is stored.
  FULMEN_DEVICE bool next_tile() {
    issue_values();
    const bool more = consumer().open_tile(tiles_.next());
    if (more) {
      queries_.wait_full();
      issue_scores();
    } else {
      end_turn<0>();
    }
    release_values();
    consumer().close_tile();
    return more;
  }

  FULMEN_DEVICE void finish() {
    wgmma_wait<0>(scores_);
    wait_stores_read();
  }

  FULMEN_DEVICE const QueryTile& tile() const { return shared_.queue.at(tiles_); }

  /// With kPlain the caller knows that the next block lies just below, and that neither it nor
  /// this one hides anything.
  template <bool kPlain = false>
  FULMEN_DEVICE void next_block() {
    issue_values<kPlain>();
    if constexpr (kPlain) {
      iterator_.step_down();
    } else {
      iterator_.advance();
    }
    issue_scores<kPlain>();
    release_values();
  }

  /// With kPlain the caller knows that the block isn't the tile's last.
  template <bool kPlain = false>
  FULMEN_DEVICE void await_scores() {
    wgmma_wait<0>(scores_);
    keys_.release_to_cluster(arguments_.work.cluster());
    if (!kPlain && iterator_.last()) queries_.release();
  }

  const Arguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.
  QueryQueue::Reader tiles_;

 private:
  FULMEN_DEVICE Consumer& consumer() { return static_cast<Consumer&>(*this); }

  /// Starts a turn with output += probabilities V. Both products of a block that only other
  /// warpgroups see are left out.
  template <bool kSeen = false>
  FULMEN_DEVICE void issue_values() {
    values_.wait_full();
    ping_pong_.wait();
    if (!kSeen && !iterator_.seen()) return;
    wgmma_fence(output_, probs_);
    consumer().add_values(shared_.v[values_.stage()]);
    wgmma_commit();
  }

  /// Ends the turn with scores = Q K^T.
  template <bool kSeen = false>
  FULMEN_DEVICE void issue_scores() {
    keys_.wait_full();
    if (!kSeen && !iterator_.seen()) return end_turn<0>();
    wgmma_fence(scores_);
    multiply(scores_, rows_of(shared_.q.tiles[warp_ / 4][queries_.stage()]),
             rows_of(shared_.k[keys_.stage()]), Sum::kReplace);
    wgmma_commit();
    end_turn<1>();
  }

  /// Waits for the output, behind which kPending groups of products were issued.
  template <int kPending>
  FULMEN_DEVICE void end_turn() {
    ping_pong_.pass();
    wgmma_wait<kPending>();
  }

  FULMEN_DEVICE void release_values() {
    hold(output_);
    hold(probs_);
    values_.release_to_cluster(arguments_.work.cluster());
  }

  Cursor<kConfig.q_stages> queries_;
  Cursor<kConfig.k_stages> keys_;
  Cursor<kConfig.v_stages> values_;
  PingPong<kConfig.groups> ping_pong_;

 protected:
  Iterator iterator_;     ///< At the block in `scores_`.
  bool started_ = false;  ///< Whether the softmax has a reference.

  Accumulator<kConfig.keys> scores_;
  Probs probs_;
  Accumulator<kConfig.head_dim> output_;
};

}  // namespace fulmen::kernels::sm90

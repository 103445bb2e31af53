// The paged kernel's computing warpgroups.
#pragma once

#include "kernels/cuda/device/sm90/wgmma.cuh"
#include "kernels/cuda/paged/sm90/layout.cuh"
#include "kernels/cuda/paged/split_results.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, int kHeadDim>
class PagedConsumer {
 public:
  using Shared = PagedShared<T, kHeadDim>;

  FULMEN_DEVICE PagedConsumer(const PagedArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        call_(arguments.call),
        shared_(shared),
        warp_(warp),
        items_(shared.queue.pipeline),
        blocks_(shared.pipeline),
        ping_pong_(warp / 4) {}

  FULMEN_DEVICE void run() {
    load_queries(items_);
    if (!open_item(item())) return;
    output_.clear();
    start_rows();
    take_turn(false, true);
    issue_scores(seen());

    for (bool more = true; more;) {
      const int split_end = call_.plan.end_of_split(key_, end_);
      for (;; next_block(seen(), [&] { return seen(); })) {
        softmax_block();
        // Most blocks take this loop, which has no code to jump over.
        const int plain_end = seen_.meets_all(key_, kKeys) && !call_.modifies_scores
                                  ? min(seen_.by_all.end, min(split_end, end_ - kKeys))
                                  : 0;
        while (key_ + 2 * kKeys <= plain_end) {
          next_block(true, [] { return true; });
          await_scores();
          softmax_.to_probs(scores_, scale_, probs_, output_);
        }
        if (key_ + kKeys == split_end) break;
      }

      // The first scores of the next split, or work item, run while this one is put away.
      const bool last = split_end == end_;
      const bool was_seen = seen();
      key_ += kKeys;
      if (last) more = open_item(shared_.queue.at(items_.next()));
      take_turn(true, more);
      issue_values(was_seen);
      if (more) {
        issue_scores(seen());
      } else {
        end_turn<0>();
      }
      release_values();
      close_split(!last);
      if (last && more) {
        items_.release();
        start_rows();
      }
    }
    wgmma_wait<0>(scores_);
  }

 private:
  static constexpr PagedConfig kConfig = Shared::kConfig;
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kColumns = kConfig.group_columns();
  static constexpr bool kWide = kConfig.wide();
  /// The threads that read the same queries meet here, after the turns' barriers.
  static constexpr int kQueryBarrier = 1 + kConfig.groups;
  static constexpr int kQueryThreads = kWide ? 2 * kWarpgroup : kWarpgroup;

  FULMEN_DEVICE const cuda::WorkItem& item() const { return shared_.queue.at(items_); }
  FULMEN_DEVICE int row_group() const { return kWide ? 0 : warp_ / 4; }
  FULMEN_DEVICE int first_row() const { return (kWide ? warp_ % 4 : warp_) * 16; }
  FULMEN_DEVICE int first_column() const { return kWide ? warp_ / 4 * kColumns : 0; }
  FULMEN_DEVICE bool values_in_keys() const { return kWide && arguments_.values_in_keys; }

  /// Starts the copy of the warp's share of a work item's rows.
  FULMEN_DEVICE void load_queries(const WorkQueue::Reader& reader) {
    constexpr int kRows = kConfig.tile_rows() / Shared::kWarps;
    const cuda::WorkItem& next = shared_.queue.wait(reader);
    if (cuda::uniform(next.blocks.empty() ? 0 : next.rows.count) <= row_group() * 64) return;
    const int row = warp_ * kRows + cuda::lane_index() % kRows;
    const cuda::TokenHead place = call_.place_of(next.rows, row, next.kv_head);
    const char* start = call_.q.at(next.rows.batch, place.token, place.head);
    cuda::gather_into<kRows>(shared_.q, warp_ * kRows, call_.q,
                             row < next.rows.count ? start : nullptr);
    cuda::commit_chunks();
  }

  /// Moves to the work item's first block, and waits for its queries; the next turn shows them to
  /// the warpgroup. Returns false when the work item ends the work.
  FULMEN_DEVICE bool open_item(const cuda::WorkItem& item) {
    key_ = cuda::uniform(item.blocks.begin) * kKeys;
    end_ = cuda::uniform(item.blocks.end) * kKeys;
    if (end_ <= key_) return false;
    seen_ = call_.seen_by(item, row_group() * 64, 64);
    cuda::wait_chunks<0>();
    if (kWide) {
      fence_shared_for_async();
      named_sync(kQueryBarrier, kQueryThreads);
    }
    return true;
  }

  FULMEN_DEVICE void start_rows() {
    scale_ = call_.score_scale(item().kv_head);
    results_.open_item();
  }

  /// Whether any of the warpgroup's rows sees any key of the block.
  FULMEN_DEVICE bool seen() const { return seen_.meets(key_, kKeys); }

  /// The fence shows wgmma what ordinary stores and cp.async wrote.
  FULMEN_DEVICE void take_turn(bool with_values, bool with_keys) {
    blocks_.wait_full();
    if (with_values && with_keys) blocks_.next().wait_full();
    keys_stage_ = with_values ? blocks_.next().stage() : blocks_.stage();
    fence_shared_for_async();
    ping_pong_.wait();
  }

  template <typename IsSeen>
  FULMEN_DEVICE void next_block(bool was_seen, const IsSeen& is_seen) {
    take_turn(true, true);
    issue_values(was_seen);
    key_ += kKeys;
    issue_scores(is_seen());
    release_values();
  }

  /// Starts a turn with output += probabilities V.
  FULMEN_DEVICE void issue_values(bool seen) {
    if (!seen) return;
    wgmma_fence(output_, probs_);
    multiply(output_, probs_, columns_of(shared_.blocks[blocks_.stage()], first_column()),
             Sum::kAdd);
    wgmma_commit();
  }

  /// Ends the turn with scores = Q K^T.
  FULMEN_DEVICE void issue_scores(bool seen) {
    if (!seen) return end_turn<0>();
    wgmma_fence(scores_);
    multiply(scores_, rows_of(shared_.q, row_group() * 64), rows_of(shared_.blocks[keys_stage_]),
             Sum::kReplace);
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
    blocks_.release();
  }

  FULMEN_DEVICE void await_scores() {
    wgmma_wait<0>(scores_);
    if (!values_in_keys()) blocks_.release();
  }

  /// The next work item's queries arrive during this one's last softmax.
  FULMEN_DEVICE void softmax_block() {
    await_scores();
    if (key_ + kKeys == end_) {
      named_sync(kQueryBarrier + row_group(), kQueryThreads);
      load_queries(items_.next());
    }
    if (!seen()) return;
    call_.modify_and_mask(scores_, item(), seen_, first_row(), key_, scale_);
    softmax_.to_probs(scores_, scale_, probs_, output_, call_.slopes.present());
  }

  /// Puts the warp's result over one split where it belongs, and starts afresh.
  FULMEN_DEVICE void close_split(bool more) {
    constexpr int kWarpWords = decltype(results_)::kWarpWords;
    float4* room = arguments_.merged == nullptr
                       ? reinterpret_cast<float4*>(shared_.raw)
                       : arguments_.merged + blockIdx.x * Shared::kWarps * kWarpWords;
    results_.template close<T>(call_, item(), first_row(), first_column(), scale_, softmax_,
                               output_, room + warp_ * kWarpWords, more);
    output_.clear();
    softmax_ = {};
  }

  const PagedArguments& arguments_;
  const cuda::PagedCall& call_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.

  WorkQueue::Reader items_;
  Cursor<kConfig.stages> blocks_;  ///< The first that the warp has not released.
  int keys_stage_;                 ///< Of this turn.
  PingPong<kConfig.groups> ping_pong_;

  int key_;  ///< The first of the block in `scores_`.
  int end_;  ///< Of the work item's blocks.
  cuda::Seen seen_;
  cuda::ScoreScale scale_;

  Accumulator<kKeys> scores_;
  Operand<T, kKeys> probs_;
  Accumulator<kColumns> output_;
  cuda::RowSoftmax softmax_;
  cuda::SplitResults<kColumns> results_;
};

}  // namespace fulmen::kernels::sm90

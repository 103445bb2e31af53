// The paged kernel's computing warpgroups.
#pragma once

#include "kernels/cuda/sm90/paged_layout.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, int kHeadDim>
class PagedConsumer {
 public:
  using Shared = PagedShared<T, kHeadDim>;

  FULMEN_DEVICE PagedConsumer(const PagedArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        pieces_(shared.queue.pipeline),
        keys_(shared.pipelines[0]),
        values_(shared.pipelines[1]),
        turns_(warp / 4) {}

  FULMEN_DEVICE void run() {
    output_.clear();
    for (load_queries(pieces_); open_piece(); pieces_.release()) {
      wait_chunks<0>();
      take_turn<false, true>();
      issue_scores();
      for (bool more = true; more;) {
        const int split_end = end_of_split();
        weigh_block();
        while (key_ + kKeys < split_end) {
          take_turn<true, true>();
          issue_values();
          key_ += kKeys;
          issue_scores();
          release_values();
          weigh_block();
        }

        // The next split's first scores run while this one is put away.
        more = split_end < end_;
        if (more) keys_.wait_full();
        take_turn<true, false>();
        issue_values();
        key_ += kKeys;
        if (more) {
          issue_scores();
        } else {
          end_turn<0>();
        }
        release_values();
        if (!more) load_queries(pieces_.next());
        close_split(more);
      }
      wait_products<0>(scores_);
    }
  }

 private:
  static constexpr int kKeys = Shared::kConfig.keys();
  static constexpr int kStages = Shared::kConfig.stages;

  FULMEN_DEVICE const cuda::Piece& piece() const { return shared_.queue.at(pieces_); }
  FULMEN_DEVICE int group_size() const { return arguments_.plan.group; }
  FULMEN_DEVICE int own_row(int half) const {
    return warp_ * 16 + cuda::fragment_row(cuda::lane_index(), half);
  }

  /// Rows past the tile's end act as its last, so that they never need the slow softmax by
  /// themselves.
  FULMEN_DEVICE int token_of(int row) const {
    return (piece().rows.first + lesser(row, piece().rows.count - 1)) / group_size();
  }

  /// Starts the copy of the warp's rows. The warpgroup must be done with the last piece's.
  FULMEN_DEVICE void load_queries(const PieceQueue::Reader& reader) {
    const cuda::Piece& next = shared_.queue.wait(reader);
    if (cuda::uniform(next.rows.count) <= warp_ / 4 * 64) return;
    const int row = warp_ * 16 + cuda::lane_index() % 16;
    const TokenHead place = TokenHead::of(next.rows, row, next.kv_head, group_size());
    const char* start = arguments_.q.at(next.rows.batch, place.token, place.head);
    gather_into<16>(shared_.q, warp_ * 16, arguments_.q, row < next.rows.count ? start : nullptr);
    commit_chunks();
  }

  /// Returns false when the piece ends the work.
  FULMEN_DEVICE bool open_piece() {
    key_ = cuda::uniform(piece().blocks.begin) * kKeys;
    end_ = cuda::uniform(piece().blocks.end) * kKeys;
    if (end_ <= key_) return false;
    const int row = warp_ / 4 * 64;
    const Range tokens{token_of(row), token_of(row + 63) + 1};
    const Range any = piece().sequence.keys_seen_by_any(tokens);
    const Range all = piece().sequence.keys_seen_by_all(tokens);
    seen_by_any_ = {cuda::uniform(any.begin),
                    cuda::uniform(row < piece().rows.count ? any.end : 0)};
    seen_by_all_ = {cuda::uniform(all.begin), cuda::uniform(all.end)};
    scale_ = arguments_.results.score_scale(piece().kv_head);
    splits_done_ = 0;
    return true;
  }

  FULMEN_DEVICE int end_of_split() const {
    return arguments_.plan.invariant ? lesser(cuda::Split(key_).end(), end_) : end_;
  }

  /// Whether any of the warpgroup's rows sees any key of the block.
  FULMEN_DEVICE bool seen() const {
    return key_ < seen_by_any_.end && key_ + kKeys > seen_by_any_.begin;
  }

  /// The fence shows wgmma what ordinary stores and cp.async wrote.
  template <bool kValues, bool kNextKeys>
  FULMEN_DEVICE void take_turn() {
    if (kValues) values_.wait_full();
    if (kNextKeys) keys_.wait_full();
    fence_shared_for_async();
    turns_.wait();
  }

  /// Starts a turn with output += weights V.
  FULMEN_DEVICE void issue_values() {
    if (!seen()) return;
    begin_products(output_, weights_);
    multiply(output_, weights_, columns_of(shared_.blocks[1][values_.stage()]), Sum::kAdd);
    commit_products();
  }

  /// Ends the turn with scores = Q K^T.
  FULMEN_DEVICE void issue_scores() {
    if (!seen()) return end_turn<0>();
    begin_products(scores_);
    multiply(scores_, rows_of(shared_.q, warp_ / 4 * 64), rows_of(shared_.blocks[0][keys_.stage()]),
             Sum::kReplace);
    commit_products();
    end_turn<1>();
  }

  /// Waits for the output, behind which kPending groups of products were issued.
  template <int kPending>
  FULMEN_DEVICE void end_turn() {
    turns_.pass();
    wait_products<kPending>();
  }

  FULMEN_DEVICE void release_values() {
    hold(output_);
    hold(weights_);
    values_.release();
  }

  FULMEN_DEVICE void weigh_block() {
    wait_products<0>(scores_);
    keys_.release();
    if (!seen()) return;
    if (key_ < seen_by_all_.begin || key_ + kKeys > seen_by_all_.end) {
      Range kept[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = token_of(own_row(half));
        const Range keys = piece().sequence.keys_seen_by_any({token, token + 1});
        kept[half] = {keys.begin - key_, keys.end - key_};
      }
      scores_.keep_columns(kept, scale_.hidden());
    }
    softmax_.weigh(scores_, scale_, weights_, output_);
  }

  /// Puts the warp's result over one split where it belongs, and starts afresh.
  FULMEN_DEVICE void close_split(bool more) {
    if (warp_ * 16 < cuda::uniform(piece().rows.count)) {
      cuda::RowWeights rows[2] = {softmax_.row(0), softmax_.row(1)};
      const int slot = cuda::uniform(piece().slot);
      if (slot >= 0) {
        store_partial(rows, slot + splits_done_);
      } else {
        if (splits_done_ > 0) fold_in(rows);
        if (more) {
          fold_out(rows);
        } else {
          store_final(rows);
        }
      }
    }
    ++splits_done_;
    output_.clear();
    softmax_ = {};
  }

  FULMEN_DEVICE void store_partial(const cuda::RowWeights (&rows)[2], int slot) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = own_row(half) < piece().rows.count;
      float* target = arguments_.results.partials.at(slot, piece().kv_head, own_row(half));
      cuda::store_wide(output_, half, target, exists ? kHeadDim : 0);
      cuda::store_if(exists && cuda::lane_index() % 4 == 0, target + kHeadDim, rows[half].reference,
                     rows[half].sum);
    }
  }

  /// The thread's output over the earlier splits, in register order, 32 words apart.
  FULMEN_DEVICE float4* folded_output() const {
    constexpr int kWarpWords = 16 * kHeadDim / 4;
    float4* tile = arguments_.folds == nullptr
                       ? reinterpret_cast<float4*>(shared_.raw)
                       : arguments_.folds + blockIdx.x * Shared::kWarps * kWarpWords;
    return tile + warp_ * kWarpWords + cuda::lane_index();
  }

  FULMEN_DEVICE void fold_in(cuda::RowWeights (&rows)[2]) {
    const auto upper = folded_[0].fold(rows[0], scale_);
    const auto lower = folded_[1].fold(rows[1], scale_);
    rows[0] = folded_[0];
    rows[1] = folded_[1];
    const float4* earlier = folded_output();
#pragma unroll
    for (int i = 0; i < output_.kSize; i += 4) {
      const float4 word = earlier[i / 4 * 32];
      output_[i] = upper(word.x, output_[i]);
      output_[i + 1] = upper(word.y, output_[i + 1]);
      output_[i + 2] = lower(word.z, output_[i + 2]);
      output_[i + 3] = lower(word.w, output_[i + 3]);
    }
  }

  FULMEN_DEVICE void fold_out(const cuda::RowWeights (&rows)[2]) {
    folded_[0] = rows[0];
    folded_[1] = rows[1];
    float4* target = folded_output();
#pragma unroll
    for (int i = 0; i < output_.kSize; i += 4) {
      target[i / 4 * 32] = {output_[i], output_[i + 1], output_[i + 2], output_[i + 3]};
    }
  }

  FULMEN_DEVICE void store_final(const cuda::RowWeights (&rows)[2]) {
    const PagedResults& results = arguments_.results;
    const cuda::TileRows& tile = piece().rows;
    const float value_scale = results.v_scale[piece().kv_head];
    output_.scale_rows({rows[0].normaliser(value_scale), rows[1].normaliser(value_scale)});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TokenHead place = TokenHead::of(tile, own_row(half), piece().kv_head, group_size());
      const bool exists = own_row(half) < tile.count;
      cuda::store_row<T>(output_, half, results.out, {tile.batch, place.token, place.head, exists});
      if (results.lse.data != nullptr && exists && cuda::lane_index() % 4 == 0) {
        results.lse.at(tile.batch, place.token, place.head) = rows[half].lse(scale_);
      }
    }
  }

  const PagedArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.

  PieceQueue::Reader pieces_;
  Cursor<kStages> keys_, values_;
  Turns<2> turns_;

  int key_;  ///< The first of the block in `scores_`.
  int end_;  ///< Of the piece's blocks.
  int splits_done_;
  Range seen_by_any_, seen_by_all_;
  cuda::ScoreScale scale_;

  Accumulator<kKeys> scores_;
  Operand<T, kKeys> weights_;
  Accumulator<kHeadDim> output_;
  cuda::RowSoftmax softmax_;
  cuda::RowWeights folded_[2];
};

}  // namespace fulmen::kernels::sm90

// Puts a warp's result over each split of a work item (split_kv.h) where it belongs.
#pragma once

#include "kernels/cuda/paged/call.cuh"

namespace fulmen::kernels::cuda {

/// For 16 rows by kColumns of the output.
template <int kColumns>
class SplitResults {
 public:
  /// The room that a warp needs for its output over the earlier splits.
  static constexpr int kWarpWords = 16 * kColumns / 4;

  FULMEN_DEVICE void open_item() { done_ = 0; }

  /// `row` and `column` are the warp's first in the tile. `more` says that another split follows.
  template <typename T>
  FULMEN_DEVICE void close(const PagedCall& call, const WorkItem& item, int row, int column,
                           ScoreScale scale, const RowSoftmax& softmax,
                           Accumulator<kColumns>& output, float4* room, bool more) {
    if (row < uniform(item.rows.count)) {
      RowProbs rows[2] = {softmax.row(0), softmax.row(1)};
      const int slot = uniform(item.slot);
      if (slot >= 0) {
        store_partial(call, item, slot + done_, row, column, output, rows);
      } else {
        if (done_ > 0) merge_in(room + lane_index(), scale, output, rows);
        if (more) {
          merge_out(room + lane_index(), output, rows);
        } else {
          call.finish_rows<T>(item.rows, row, item.kv_head, column, output, rows);
        }
      }
    }
    ++done_;
  }

  /// For a work item that has just one split.
  template <typename T>
  static FULMEN_DEVICE void close_whole(const PagedCall& call, const WorkItem& item, int row,
                                        int column, const RowProbs (&rows)[2],
                                        Accumulator<kColumns>& output) {
    if (row >= uniform(item.rows.count)) return;
    const int slot = uniform(item.slot);
    if (slot >= 0) return store_partial(call, item, slot, row, column, output, rows);
    call.finish_rows<T>(item.rows, row, item.kv_head, column, output, rows);
  }

 private:
  static FULMEN_DEVICE void store_partial(const PagedCall& call, const WorkItem& item, int slot,
                                          int row, int column, const Accumulator<kColumns>& output,
                                          const RowProbs (&rows)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + fragment_row(lane_index(), half);
      const bool exists = own < item.rows.count;
      float* target = call.partials.at(slot, item.kv_head, own);
      store_wide(output, half, target + column, exists ? kColumns : 0);
      store_if(exists && column == 0 && lane_index() % 4 == 0, target + call.partials.columns,
               rows[half].reference, rows[half].sum);
    }
  }

  /// A thread's words are in register order, 32 apart.
  FULMEN_DEVICE void merge_in(const float4* earlier, ScoreScale scale,
                              Accumulator<kColumns>& output, RowProbs (&rows)[2]) {
    const auto upper = merged_[0].merge(rows[0], scale);
    const auto lower = merged_[1].merge(rows[1], scale);
    rows[0] = merged_[0];
    rows[1] = merged_[1];
#pragma unroll
    for (int i = 0; i < output.kSize; i += 4) {
      const float4 word = earlier[i / 4 * 32];
      output[i] = upper(word.x, output[i]);
      output[i + 1] = upper(word.y, output[i + 1]);
      output[i + 2] = lower(word.z, output[i + 2]);
      output[i + 3] = lower(word.w, output[i + 3]);
    }
  }

  FULMEN_DEVICE void merge_out(float4* target, const Accumulator<kColumns>& output,
                               const RowProbs (&rows)[2]) {
    merged_[0] = rows[0];
    merged_[1] = rows[1];
#pragma unroll
    for (int i = 0; i < output.kSize; i += 4) {
      target[i / 4 * 32] = {output[i], output[i + 1], output[i + 2], output[i + 3]};
    }
  }

  int done_;
  RowProbs merged_[2];
};

}  // namespace fulmen::kernels::cuda

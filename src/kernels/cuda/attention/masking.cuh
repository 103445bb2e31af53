// Hides, in a warp's 16 rows of scores, what causality, a window or the sequence's end hides.
// Queries and keys count from the sequence's start.
#pragma once

#include "kernels/cuda/device/fragment.cuh"
#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

/// For rows that are queries.
template <int kKeys>
FULMEN_DEVICE void hide_unseen_keys(Accumulator<kKeys>& scores, const Sequence& sequence, int query,
                                    int key) {
  Range kept[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = query + fragment_row(lane_index(), half);
    const Range keys = sequence.keys_seen_by_any({row, row + 1});
    kept[half] = {keys.begin - key, keys.end - key};
  }
  scores.keep_columns(kept, -kInfinity);
}

/// For rows that are keys.
template <int kQueries>
FULMEN_DEVICE void hide_unseen_queries(Accumulator<kQueries>& scores, const Sequence& sequence,
                                       int key, int query) {
  Range kept[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = key + fragment_row(lane_index(), half);
    const Range queries = sequence.queries_seeing_any({row, row + 1});
    kept[half] = {queries.begin - query, row < sequence.k_len ? queries.end - query : 0};
  }
  scores.keep_columns(kept, -kInfinity);
}

/// What some rows of one side see of the other side's.
struct Seen {
  Range by_any, by_all;

  FULMEN_DEVICE bool meets(int first, int count) const {
    return first < by_any.end && first + count > by_any.begin;
  }
  FULMEN_DEVICE bool meets_all(int first, int count) const {
    return first >= by_all.begin && first + count <= by_all.end;
  }
};

/// The same for a run of a sequence's queries, or else keys.
template <bool kKeys>
struct HeldView : Seen {
  FULMEN_DEVICE HeldView(const Sequence& sequence, Range rows) {
    const Range real{rows.begin, min(rows.end, kKeys ? sequence.k_len : sequence.q_len)};
    by_any = kKeys ? sequence.queries_seeing_any(real) : sequence.keys_seen_by_any(real);
    by_all = kKeys ? sequence.queries_seeing_all(real) : sequence.keys_seen_by_all(real);
    if (real.empty()) by_any = {};
    if (real.empty() || (kKeys && real.end < rows.end)) by_all = {};
  }

  /// For 16 of the rows, from `row` on.
  template <int kColumns>
  static FULMEN_DEVICE void hide(Accumulator<kColumns>& scores, const Sequence& sequence, int row,
                                 int first) {
    if constexpr (kKeys) {
      hide_unseen_queries(scores, sequence, row, first);
    } else {
      hide_unseen_keys(scores, sequence, row, first);
    }
  }
};

}  // namespace fulmen::kernels::cuda

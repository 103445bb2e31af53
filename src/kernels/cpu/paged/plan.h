// How paged attention is cut into tasks for threads. No choice made here from the thread count or
// from the rest of the batch changes a bit of the result.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/params/paged_attention.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::cpu {

/// Attention is computed afresh over each run of this many positions, and the results are merged
/// in rising order, whether one task computes them all or each has a task of its own.
inline constexpr int kSplitKeys = 512;

/// Up to this many rows in a head group, reading the pages in place beats converting tiles.
inline constexpr int kMaxStreamedRows = 16;

/// The splits that hold any of these keys.
inline Range splits_of(Range keys) {
  return keys.empty() ? Range{} : Range{keys.begin / kSplitKeys, ceil_div(keys.end, kSplitKeys)};
}

/// The same rows of one or more head groups of a sequence.
struct PagedTask {
  int index = 0;  ///< The sequence's.
  Sequence sequence;
  Range kv_heads;
  std::int64_t first_row = 0;
  int rows = 0;  ///< In each head group.
  bool streamed = false;
  Range splits;
  /// Where its first split lies among the partial results, which are [split, head, row] for each
  /// set of heads. Negative for a task that has all the splits and writes the output itself.
  std::int64_t partial = -1;
  double cost = 0;

  [[nodiscard]] int all_rows() const { return kv_heads.size() * rows; }
};

struct PagedPlan {
  int threads = 1;
  std::vector<PagedTask> tasks;   ///< The costliest first.
  std::vector<PagedTask> merges;  ///< Afterwards, each turns partial results into output.
  std::int64_t partial_rows = 0;
};

PagedPlan plan_paged_attention(const AttentionProblem& problem, const PageTable& table,
                               int threads);

}  // namespace fulmen::kernels::cpu

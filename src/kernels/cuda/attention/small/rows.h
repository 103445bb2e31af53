// Packed GQA: the query heads that share a key/value head, stacked as the rows of one matrix.
#pragma once

#include "kernels/divisor.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::small {

/// The rows of one mma.sync, and the unit in which shared memory is handed out.
inline constexpr int kSlabRows = 16;

/// Rows go token by token, each with all the heads of its group. Dropout draws its bits for 16
/// tokens of one head at a time, so under it the heads alternate in runs of 16 tokens.
class PackedRows {
 public:
  struct Place {
    int token;   ///< Sq or more for padding.
    int member;  ///< The head, within its group.
  };

  PackedRows(const AttentionProblem& problem, bool in_runs)
      : group_(problem.heads / problem.kv_heads),
        shift_(in_runs ? 4 : 0),
        tokens_(problem.q_rows) {}

  [[nodiscard]] FULMEN_HOST_DEVICE int group() const { return group_; }
  [[nodiscard]] FULMEN_HOST_DEVICE int count() const {
    return (((tokens_ - 1) >> shift_) + 1) * group_ << shift_;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE Place at(int row) const {
    const int run = row >> shift_;
    const int lap = run / group_;
    return {row + ((lap - run) << shift_), run - lap * group_};
  }

  /// The tokens that `count` rows from `first` on belong to. Both are multiples of kSlabRows.
  [[nodiscard]] FULMEN_HOST_DEVICE Range tokens_of(int first, int count) const {
    return {at(first).token, min(at(first + count - 1).token + 1, tokens_)};
  }

 private:
  Divisor group_;
  int shift_;
  int tokens_;
};

}  // namespace fulmen::kernels::small

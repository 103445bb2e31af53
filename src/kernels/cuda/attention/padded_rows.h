// Scratch rows for the backward pass: one for each query, with every sequence padded to whole
// blocks, so that a block is one aligned copy and never reaches into the next sequence.
#pragma once

#include <cstdint>

#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

class PaddedRows {
 public:
  /// A block of a sequence. It may lie wholly in the padding.
  struct Place {
    Sequence sequence;
    int index = 0;  ///< The sequence's, for sequence_at.
    int row = 0;
  };

  PaddedRows(const AttentionProblem& problem, int block_rows)
      : block_rows_(block_rows),
        sequence_blocks_(ceil_div(problem.q_rows, block_rows)),
        blocks_(1 + (problem.packed() ? problem.q_rows / block_rows + sequence_count(problem)
                                      : problem.batch * sequence_blocks_)) {}

  [[nodiscard]] FULMEN_HOST_DEVICE int block_rows() const { return block_rows_; }
  /// For each head.
  [[nodiscard]] FULMEN_HOST_DEVICE int blocks() const { return blocks_; }
  /// A block that is all padding, for steps that must change nothing.
  [[nodiscard]] FULMEN_HOST_DEVICE int idle_block() const { return blocks_ - 1; }

  /// The scratch row at which a head's block starts.
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t start(int head, int block) const {
    return (std::int64_t{head} * blocks_ + block) * block_rows_;
  }

  /// Each packed sequence starts one block later than it would unpadded, for every one before it.
  [[nodiscard]] FULMEN_HOST_DEVICE int first_block(const AttentionProblem& problem,
                                                   const Sequence& sequence, int index) const {
    if (!problem.packed()) return index * sequence_blocks_;
    return sequence.q_start / block_rows_ + rank_of(problem, index);
  }

  /// The inverse of first_block. Offsets out of order give some place inside the tensors.
  [[nodiscard]] FULMEN_HOST_DEVICE Place find(const AttentionProblem& problem, int block) const {
    if (block == idle_block()) return {};
    const int index = problem.packed() ? search(problem, block) : block / sequence_blocks_;
    const Sequence sequence = sequence_at(problem, index);
    const int offset = block - first_block(problem, sequence, index);
    return {sequence, index, clamped(offset, 0, sequence_blocks_) * block_rows_};
  }

 private:
  // Ranks count in the order of the rows: the spare ones in front, the sequences, the spare rest.
  static FULMEN_HOST_DEVICE int rank_of(const AttentionProblem& problem, int index) {
    if (index == problem.batch) return 0;
    return index < problem.batch ? index + 1 : index;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE int search(const AttentionProblem& problem, int block) const {
    int low = 0;
    for (int high = problem.batch + 1; low < high;) {
      const int rank = (low + high + 1) / 2;
      const int start = clamped(problem.cu_seqlens_q[rank - 1], 0, problem.q_rows);
      if (start / block_rows_ + rank <= block) {
        low = rank;
      } else {
        high = rank - 1;
      }
    }
    if (low == 0) return problem.batch;
    return low <= problem.batch ? low - 1 : low;
  }

  int block_rows_;
  int sequence_blocks_;
  int blocks_;
};

/// What the backward kernels know of each query, in PaddedRows and in lane_order.
struct QueryStatistics {
  PaddedRows rows;
  float* lse = nullptr;    ///< +inf for padding and for rows that saw no key.
  float* delta = nullptr;  ///< out . dout - dlse; 0 for those rows.
};

}  // namespace fulmen::kernels::cuda

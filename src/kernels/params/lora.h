// The contract of the kernels that add LoRA's low-rank terms to a linear layer's sums.
//
// The host groups a step's tokens into tiles that share an adapter. `shrink` multiplies each tile
// by its adapter's A, and `expand` multiplies that by B, adds it to the sums and applies the
// layer's activation. Every sum's order follows from the layer's inputs and the adapter's own rank,
// so a token's bits don't depend on the batch.
#pragma once

#include <cstdint>

#include "kernels/params/gemm.h"

namespace fulmen::kernels {

inline constexpr int kNoAdapter = -1;
/// Ranks are padded with zeros to a multiple of this.
inline constexpr int kLoraRankUnit = 4;

struct LoraTile {
  static constexpr int kTokens = 16;

  int slot;             ///< Or kNoAdapter.
  int tokens[kTokens];  ///< Those that it has come first, and -1 fills it up.
};

/// What one slot's adapter adds to one segment: scale B A x.
struct LoraTerm {
  int rank = 0;  ///< 0 if it leaves the segment alone.
  float scale = 0;
};

/// A joined layer's outputs fall into segments, such as q, k and v, with an A and a B for each. In
/// a slot, all the As come first. Each matrix has room for `max_rank`, and is dense at its own
/// rank: [rank, inputs] and [the segment's outputs, rank].
struct LoraShape {
  static constexpr int kMostSegments = 4;

  int inputs = 0;
  int max_rank = 0;
  int segments = 0;
  int ends[kMostSegments] = {};

  [[nodiscard]] FULMEN_HOST_DEVICE int outputs() const { return ends[segments - 1]; }
  [[nodiscard]] FULMEN_HOST_DEVICE Range columns(int segment) const {
    return {segment == 0 ? 0 : ends[segment - 1], ends[segment]};
  }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t a_offset(int segment) const {
    return std::int64_t{segment} * max_rank * inputs;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t b_offset(int segment) const {
    return a_offset(segments) + std::int64_t{max_rank} * columns(segment).begin;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t elements() const {
    return a_offset(segments) + std::int64_t{max_rank} * outputs();
  }
};

struct LoraParams {
  /// The inputs that one task of `shrink` sums, the ranks that it makes, and the columns of one
  /// task of `expand`.
  static constexpr int kSplitInputs = 1024;
  static constexpr int kTaskRanks = 16;
  static constexpr int kTaskColumns = 256;

  LoraShape shape;
  int rank = 0;  ///< No term has a higher one.
  int tokens = 0;
  int tile_count = 0;
  const LoraTile* tiles = nullptr;
  const LoraTerm* terms = nullptr;  ///< [slots, segments]
  std::int64_t terms_stride = 0;
  Matrix weights;  ///< A row for each slot, in the dtype of x.
  Matrix x;
  float* shrunk = nullptr;  ///< [splits, tokens, segments, rank]
  Matrix sums;
  /// When it is gated, there is one segment, or one for each half.
  Activation activation = Activation::kNone;
  Matrix out;  ///< The same memory as `sums` if there is no activation.

  struct ShrinkTask {
    int tile, segment, first_rank, split;
  };
  struct ExpandTask {
    int tile, segment;
    Range columns;  ///< Of `out`.
  };

  [[nodiscard]] FULMEN_HOST_DEVICE int splits() const {
    return ceil_div(shape.inputs, int{kSplitInputs});
  }
  [[nodiscard]] FULMEN_HOST_DEVICE int halves() const { return is_gated(activation) ? 2 : 1; }
  [[nodiscard]] FULMEN_HOST_DEVICE LoraTerm term(int slot, int segment) const {
    return slot == kNoAdapter ? LoraTerm{} : terms[slot * terms_stride + segment];
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float* shrunk_at(int split, int token, int segment) const {
    return shrunk + ((std::int64_t{split} * tokens + token) * shape.segments + segment) * rank;
  }
  /// These two count elements of `weights`.
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t a_row(int slot, int segment, int row) const {
    return slot * weights.row_stride + shape.a_offset(segment) + std::int64_t{row} * shape.inputs;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t b_row(int slot, int segment, int own_rank,
                                                      int column) const {
    return slot * weights.row_stride + shape.b_offset(segment) +
           std::int64_t{column - shape.columns(segment).begin} * own_rank;
  }

  [[nodiscard]] FULMEN_HOST_DEVICE int shrink_tasks() const {
    return tile_count * splits() * shape.segments * ceil_div(rank, int{kTaskRanks});
  }
  /// Neighbours read the same part of x.
  [[nodiscard]] FULMEN_HOST_DEVICE ShrinkTask shrink_task(int index) const {
    const int blocks = ceil_div(rank, int{kTaskRanks});
    const int part = index / (blocks * shape.segments);
    return {part / splits(), index / blocks % shape.segments, index % blocks * kTaskRanks,
            part % splits()};
  }

  /// The columns of `out` that a segment, or with a gated activation both halves, stands behind.
  [[nodiscard]] FULMEN_HOST_DEVICE Range out_columns(int segment) const {
    if (!is_gated(activation)) return shape.columns(segment);
    return {0, segment == 0 ? shape.outputs() / 2 : 0};
  }
  [[nodiscard]] FULMEN_HOST_DEVICE int tasks_in(int segment) const {
    return ceil_div(out_columns(segment).size(), int{kTaskColumns});
  }
  [[nodiscard]] FULMEN_HOST_DEVICE int expand_tasks() const {
    int count = 0;
    for (int segment = 0; segment < shape.segments; ++segment) count += tasks_in(segment);
    return count * tile_count;
  }
  /// Neighbours read the same part of B, if their tiles have the same adapter.
  [[nodiscard]] FULMEN_HOST_DEVICE ExpandTask expand_task(int index) const {
    int block = index / tile_count;
    int segment = 0;
    while (block >= tasks_in(segment)) block -= tasks_in(segment++);
    const Range all = out_columns(segment);
    const int first = all.begin + block * kTaskColumns;
    return {index % tile_count, segment, {first, min(first + kTaskColumns, all.end)}};
  }
  /// The same task in the gates' half of the sums, 0, or in the other.
  [[nodiscard]] FULMEN_HOST_DEVICE ExpandTask in_half(const ExpandTask& task, int half) const {
    if (half == 0) return task;
    const int gates = shape.outputs() / 2;
    return {task.tile, shape.segments - 1, {gates + task.columns.begin, gates + task.columns.end}};
  }
};

/// A warp expands 32 columns in four products of 8. This gives column `place` of product `part`,
/// such that the columns 2q and 2q + 1 of all four, which one lane gets, are 8q to 8q + 7.
FULMEN_HOST_DEVICE constexpr int lora_warp_column(int part, int place) {
  return place / 2 * 8 + part * 2 + place % 2;
}

}  // namespace fulmen::kernels

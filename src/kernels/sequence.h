// Where a sequence lies in its tensors, and which of its keys each query sees.
#pragma once

#include <cstdint>

#include "kernels/params/attention.h"
#include "kernels/portable.h"

namespace fulmen::kernels {

/// [begin, end); empty when end <= begin.
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE bool empty() const { return end <= begin; }
  [[nodiscard]] FULMEN_HOST_DEVICE int size() const { return max(end - begin, 0); }
};

/// Query i sees key j when low <= j - i <= high, both counted from the sequence's start.
struct Sequence {
  int batch = 0;  ///< Index on the tensors' batch axis: 0 when packed.
  int q_start = 0;
  int q_len = 0;
  int k_start = 0;
  int k_len = 0;
  int low = 0;
  int high = 0;

  /// The keys that at least one of these queries sees.
  [[nodiscard]] FULMEN_HOST_DEVICE Range keys_seen_by_any(Range queries) const {
    return {max(queries.begin + low, 0), min(queries.end + high, k_len)};
  }
  /// The keys that all of these queries see, which need no mask.
  [[nodiscard]] FULMEN_HOST_DEVICE Range keys_seen_by_all(Range queries) const {
    return {max(queries.end - 1 + low, 0), min(queries.begin + high + 1, k_len)};
  }
  /// The queries that see at least one of these keys.
  [[nodiscard]] FULMEN_HOST_DEVICE Range queries_seeing_any(Range keys) const {
    return {max(keys.begin - high, 0), min(keys.end - low, q_len)};
  }
  /// The queries that see all of these keys.
  [[nodiscard]] FULMEN_HOST_DEVICE Range queries_seeing_all(Range keys) const {
    return {max(keys.end - 1 - high, 0), min(keys.begin - low + 1, q_len)};
  }
};

/// The rows of packed sequence `index`, inside [0, rows) whatever the offsets hold.
/// Indices `batch` and `batch + 1` are the spare rows before the first and after the last sequence.
FULMEN_HOST_DEVICE Range packed_rows(IndexList offsets, int batch, int rows, int index) {
  if (index == batch) return {0, clamped(offsets[0], 0, rows)};
  if (index > batch) return {clamped(offsets[batch], 0, rows), rows};
  const int begin = clamped(offsets[index], 0, rows);
  return {begin, clamped(offsets[index + 1], begin, rows)};
}

/// How many indices sequence_at takes. Packed tensors have two more than they have sequences: the
/// spare rows at each end, as sequences whose queries see no key, so that kernels zero them with no
/// special case.
FULMEN_HOST_DEVICE int sequence_count(const AttentionProblem& problem) {
  return problem.batch + (problem.packed() ? 2 : 0);
}

FULMEN_HOST_DEVICE Sequence sequence_at(const AttentionProblem& problem, int index) {
  Sequence s{index, 0, problem.q_rows, 0, problem.k_rows, 0, 0};
  if (problem.packed()) {
    const Range q = packed_rows(problem.cu_seqlens_q, problem.batch, problem.q_rows, index);
    const Range k = packed_rows(problem.cu_seqlens_k, problem.batch, problem.k_rows, index);
    s = {0, q.begin, q.size(), k.begin, k.size(), 0, 0};
  }
  if (index >= problem.batch) {
    s.low = s.high = s.k_len;
    return s;
  }
  std::int64_t offset = problem.has_q_offset ? problem.q_offset : s.k_len - s.q_len;
  if (problem.q_offsets.data != nullptr) offset = problem.q_offsets[index];
  // j - i always lies strictly between -q_len and k_len, so clamping there changes no answer.
  const std::int64_t least = -s.q_len;
  const std::int64_t most = s.k_len;
  s.low = static_cast<int>(clamped(offset - problem.window_left, least, most));
  s.high = static_cast<int>(clamped(offset + problem.window_right, least, most));
  return s;
}

}  // namespace fulmen::kernels

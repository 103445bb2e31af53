// Where a sequence's tokens lie in a paged cache. Whatever the lengths, offsets and page table
// hold, every answer is inside the tensors.
#pragma once

#include <cstdint>

#include "kernels/params/paged_attention.h"
#include "kernels/portable.h"
#include "kernels/sequence.h"

namespace fulmen::kernels {

/// sequence_at for a paged cache: keys count from position 0, and the queries are the last of them.
FULMEN_HOST_DEVICE Sequence paged_sequence_at(const AttentionProblem& problem,
                                              const PageTable& table, int index) {
  const Range rows = problem.packed()
                         ? packed_rows(problem.cu_seqlens_q, problem.batch, problem.q_rows, index)
                         : Range{0, problem.q_rows};
  const int queries = rows.size();
  const int keys = index < problem.batch ? clamped(table.lengths[index], 0, table.capacity) : 0;
  // In 32 bits, because every block of a kernel does this for all sequences before it starts.
  const auto bound = [](std::int64_t window) {
    return static_cast<int>(min<std::int64_t>(window, kMaxExtent));
  };
  return {problem.packed() ? 0 : index,
          rows.begin,
          queries,
          0,
          keys,
          max(keys - bound(problem.window_left), 0) - queries,
          keys + min(bound(problem.window_right) - queries, 0)};
}

/// The table's entry for a position below the capacity, which may be no page at all.
FULMEN_HOST_DEVICE int page_entry(const PageTable& table, int sequence, int position) {
  return table
      .entries[sequence * table.sequence_stride + position / table.page_size * table.entry_stride];
}

struct Slot {
  int page = -1;
  int row = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE bool exists() const { return page >= 0; }
};

/// For a position below the capacity. A bad page number reads the nearest page of the pool.
FULMEN_HOST_DEVICE Slot slot_to_read(const PageTable& table, int sequence, int position) {
  return {clamped(page_entry(table, sequence, position), 0, table.pages - 1),
          position % table.page_size};
}

/// None for a position outside the table or a bad page number: any other slot has an owner.
FULMEN_HOST_DEVICE Slot slot_to_write(const PageTable& table, int sequence, int position) {
  if (position < 0 || position >= table.capacity) return {};
  const int page = page_entry(table, sequence, position);
  if (page < 0 || page >= table.pages) return {};
  return {page, position % table.page_size};
}

/// The rows of k that a sequence appends.
FULMEN_HOST_DEVICE Range new_rows(const AppendParams& params, int sequence) {
  if (params.cu_seqlens.data == nullptr) return {0, params.shape.rows};
  return packed_rows(params.cu_seqlens, params.sequences, params.shape.rows, sequence);
}

struct NewToken {
  int sequence = 0;
  int position = -1;  ///< Negative for a spare row, or if the length is too short to count it.
};

FULMEN_HOST_DEVICE NewToken new_token_at(const AppendParams& params, int batch, int row) {
  if (params.sequences == 0) return {};
  int sequence = batch;
  if (params.cu_seqlens.data != nullptr) {
    // The last sequence that starts at or before the row.
    for (int end = params.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (params.cu_seqlens[middle] <= row ? sequence : end) = middle;
    }
  }
  const Range rows = new_rows(params, sequence);
  if (row < rows.begin || row >= rows.end) return {};
  return {sequence, max(params.cache.table.lengths[sequence], 0) - (rows.end - row)};
}

/// The row of the rotary tables for a position, if they have any.
FULMEN_HOST_DEVICE int rotary_row(const Rotary& rotary, int position) {
  return clamped(position, 0, rotary.positions - 1);
}

}  // namespace fulmen::kernels

#include "engine/runner/step_writer.h"

#include <algorithm>
#include <numeric>

namespace fulmen::engine {

void write_batch(std::span<const Chunk> chunks, const StepInputs& to) {
  const std::int64_t width = to.page_tables.shape[2];
  int tokens = 0;
  int sequences = 0;
  *row_of(to.cu_seqlens) = 0;
  for (const Chunk& chunk : chunks) {
    const auto [sequence, begin, end] = chunk;
    chunk.copy_tokens(row_of(to.tokens, tokens));
    std::iota(row_of(to.positions, tokens), row_of(to.positions, tokens + end - begin), begin);
    for (int table = 0; table < to.page_tables.shape[0]; ++table) {
      const std::span pages = chunk.pages(table);
      std::copy_n(pages.data(), std::min(std::ssize(pages), width),
                  row_of(to.page_tables, table) + sequences * width);
    }
    *row_of(to.lengths, sequences) = end;
    *row_of(to.initial_slots, sequences) = chunk.initial_slot();
    *row_of(to.final_slots, sequences) = chunk.final_slot();
    tokens += end - begin;
    *row_of(to.cu_seqlens, ++sequences) = tokens;
  }
}

/// Tables with a window get rows too, which no layer reads.
void write_runs(std::span<const Chunk> chunks, std::span<const SharingRun> runs, int page_size,
                const StepInputs& to) {
  const std::int64_t width = to.rest_tables.shape[2];
  int index = 0;
  *row_of(to.prefix_offsets) = 0;
  for (const auto [count, shared] : runs) {
    for (const int end = index + count; index < end; ++index) {
      *row_of(to.prefix_offsets, index + 1) = end;
      *row_of(to.prefix_lengths, index) = index + count == end ? shared * page_size : 0;
      *row_of(to.rest_lengths, index) = chunks[index].end - shared * page_size;
      for (int table = 0; table < to.rest_tables.shape[0]; ++table) {
        const std::span pages = chunks[index].pages(table).subspan(shared);
        std::copy_n(pages.data(), std::min(std::ssize(pages), width),
                    row_of(to.rest_tables, table) + index * width);
      }
    }
  }
}

void write_queries(std::span<const Query> queries, const StepInputs& to) {
  int row = 0;
  int adjustments = 0;
  int masks = 0;
  for (const Query& query : queries) {
    *row_of(to.query_tokens, row) = query.token;
    auto& settings = *row_of<kernels::SamplingRow>(to.rules.settings, row++) = query.settings;
    settings.first_adjustment = adjustments;
    settings.adjustments = static_cast<int>(query.adjustments.size());
    std::ranges::copy(query.adjustments,
                      row_of<kernels::TokenAdjustment>(to.rules.adjustments, adjustments));
    adjustments += settings.adjustments;
    if (query.mask == nullptr) continue;
    settings.mask = masks++;
    std::ranges::copy(*query.mask, row_of<std::uint32_t>(to.rules.masks, settings.mask));
  }
}

/// Where a token is sampled in this step, that one follows.
void write_next_tokens(std::span<const Chunk> chunks, std::span<const Query> queries,
                       const StepInputs& to) {
  std::int32_t* next = row_of(to.next_tokens);
  for (const auto& [sequence, begin, end] : chunks) {
    for (int position = begin + 1; position <= end; ++position) {
      *next++ = position < sequence->size() ? sequence->token(position) : 0;
    }
  }
  int row = 0;
  for (const Query& query : queries) *row_of(to.next_tokens, query.token) = -1 - row++;
}

void write_drafts(const DraftStep& step, const StepInputs& to) {
  std::ranges::copy(step.tokens, row_of(to.tokens));
  std::ranges::copy(step.feature_rows, row_of(to.feature_rows));
  const auto count = static_cast<int>(step.chunks.size());
  for (int earlier = 0; earlier + 1 < step.passes; ++earlier) {
    for (int i = 0; i < count; ++i) {
      row_of(to.later_tokens, earlier)[i] = -1 - (earlier * count + i);
      row_of(to.later_positions, earlier)[i] = step.chunks[i].end + earlier;
      row_of(to.later_lengths, earlier)[i] = step.chunks[i].end + earlier + 1;
    }
  }
}

/// The tokens between two replays are a sequence too, which has no state.
void write_replays(std::span<const Replay> replays, const StepShape& shape, const StepInputs& to) {
  std::fill_n(row_of(to.cu_seqlens), shape.sequences + 1, shape.tokens);
  std::fill_n(row_of(to.initial_slots), shape.sequences, kNoPage);
  std::fill_n(row_of(to.final_slots), shape.sequences, kNoPage);
  *row_of(to.cu_seqlens) = 0;
  int sequence = 1;
  for (const auto& [tokens, initial_slot, final_slot] : replays) {
    *row_of(to.cu_seqlens, sequence) = tokens.begin;
    *row_of(to.cu_seqlens, sequence + 1) = tokens.end;
    *row_of(to.initial_slots, sequence) = initial_slot;
    *row_of(to.final_slots, sequence) = final_slot;
    sequence += 2;
  }
}

}  // namespace fulmen::engine

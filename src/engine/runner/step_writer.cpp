#include "engine/runner/step_writer.h"

#include <algorithm>
#include <numeric>

namespace fulmen::engine {
namespace {

constexpr std::int64_t kAdjustmentWords = ops::kWordsIn<kernels::TokenAdjustment>;

bool has_new_mask(std::span<const Query> queries, std::size_t index) {
  const Mask& mask = queries[index].mask;
  return mask != nullptr && (index == 0 || mask != queries[index - 1].mask);
}

/// The adjustments come after the masks.
int first_adjustment(std::span<const Query> queries, std::int64_t mask_words) {
  std::int64_t words = 0;
  for (std::size_t i = 0; i < queries.size(); ++i)
    words += has_new_mask(queries, i) ? mask_words : 0;
  return static_cast<int>(kernels::ceil_div(words, kAdjustmentWords));
}

}  // namespace

std::int64_t words_of_rules(std::span<const Query> queries, int vocabulary) {
  std::int64_t adjustments = first_adjustment(queries, kernels::mask_words(vocabulary));
  for (const Query& query : queries) adjustments += std::ssize(query.adjustments);
  return adjustments * kAdjustmentWords;
}

void write_batch(std::span<const Chunk> chunks, const StepInputs& to) {
  const std::int64_t width = to.page_tables.shape[2];
  int tokens = 0;
  int sequences = 0;
  *row_of(to.cu_seqlens) = 0;
  for (const Chunk& chunk : chunks) {
    const auto [sequence, begin, end, shift] = chunk;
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

void write_queries(std::span<const Query> queries, int passes, HistoryPlaces history,
                   const StepInputs& to) {
  const auto count = static_cast<int>(queries.size());
  const int first = first_adjustment(queries, to.rules.masks.shape[1]);
  kernels::Range adjustments{first, first};
  int mask = -1;
  for (int i = 0; i < count; ++i) {
    const Query& query = queries[i];
    if (!query.keeps_adjustments) {
      adjustments = {adjustments.end, adjustments.end + static_cast<int>(query.adjustments.size())};
      std::ranges::copy(query.adjustments,
                        row_of<kernels::TokenAdjustment>(to.rules.adjustments, adjustments.begin));
    }
    if (has_new_mask(queries, i))
      std::ranges::copy(*query.mask, row_of<std::uint32_t>(to.rules.masks, ++mask));
    const int row = row_of_query(i, count, passes);
    *row_of(to.query_tokens, row) = query.token;
    auto& settings = *row_of<kernels::SamplingRow>(to.rules.settings, row) = query.settings;
    settings.first_adjustment = adjustments.begin;
    settings.adjustments = adjustments.size();
    if (query.mask != nullptr) settings.mask = mask;
    settings.keep_at = history.own + i;
    if (settings.uncounted_at >= 0) settings.uncounted_at += history.last;
    if (settings.drafts_at >= 0) settings.drafts_at += history.drafts;
  }
}

/// Where a token is sampled in this step, that one follows.
void write_next_tokens(std::span<const Chunk> chunks, std::span<const Query> queries,
                       const StepInputs& to) {
  std::int32_t* next = row_of(to.next_tokens);
  for (const auto& [sequence, begin, end, shift] : chunks) {
    for (int position = begin + 1; position <= end; ++position) {
      *next++ = position < sequence->size() ? sequence->token(position) : 0;
    }
  }
  int row = 0;
  for (const Query& query : queries) *row_of(to.next_tokens, query.token) = -1 - row++;
}

void write_padding(int first, int page, const StepInputs& to) {
  for (int i = first; i < to.lengths.shape[0]; ++i) {
    const auto write_page = [&](const TensorView& tables) {
      for (int table = 0; table < tables.shape[0]; ++table)
        row_of(tables, table)[i * tables.shape[2]] = page;
    };
    *row_of(to.tokens, i) = *row_of(to.positions, i) = 0;
    *row_of(to.cu_seqlens, i + 1) = i + 1;
    *row_of(to.lengths, i) = 1;
    write_page(to.page_tables);
    *row_of(to.initial_slots, i) = *row_of(to.final_slots, i) = kNoPage;
    *row_of(to.query_tokens, i) = i;
    *row_of<kernels::SamplingRow>(to.rules.settings, i) = {.given = 0};
    if (to.next_tokens.shape[0] > 0) *row_of(to.next_tokens, i) = 0;
    if (to.rest_lengths.shape[0] == 0) continue;
    *row_of(to.prefix_offsets, i + 1) = i + 1;
    *row_of(to.prefix_lengths, i) = 0;
    *row_of(to.rest_lengths, i) = 1;
    write_page(to.rest_tables);
  }
}

void write_drafts(const DraftStep& step, const StepInputs& to) {
  std::ranges::copy(step.tokens, row_of(to.tokens));
  std::ranges::copy(step.feature_rows, row_of(to.feature_rows));
  const auto count = static_cast<int>(step.chunks.size());
  for (int i = 0; i < count; ++i) {
    const int slot = 2 * step.chunks[i].sequence->allocation.draft_slot;
    *row_of(to.initial_slots, i) = step.chunks[i].begin > 0 ? slot : kNoPage;
    *row_of(to.final_slots, i) = slot;
    if (step.passes > 1) *row_of(to.later_slots, i) = slot + 1;
  }
  for (int earlier = 0; earlier + 1 < step.passes; ++earlier) {
    for (int i = 0; i < count; ++i) {
      row_of(to.later_tokens, earlier)[i] = -1 - (earlier * count + i);
      row_of(to.later_positions, earlier)[i] = step.chunks[i].end + earlier;
      row_of(to.later_lengths, earlier)[i] = step.chunks[i].end + earlier + 1;
    }
  }
}

}  // namespace fulmen::engine

#include "engine/runner/step_shapes.h"

#include <algorithm>
#include <bit>

#include "engine/runner/step_writer.h"
#include "engine/speculative/policy.h"

namespace fulmen::engine {
namespace {

/// A page table has room for at least this many tokens.
constexpr int kLeastTableTokens = 256;
/// Every step has room for this many likeliest tokens, so that asking for them needs no new graph.
constexpr int kUsualTopWidth = 20;

int power_of_two_from(int least) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(least)));
}

/// Padding costs a GEMM nothing within its 8 rows. But it may wake more experts, which tells in a
/// small batch.
int padded_sequences(int sequences, int most) {
  const int octave = power_of_two_from(sequences) / 2;
  const int step = std::max({std::min(octave / 4, 8), octave / 16, 1});
  return std::min(kernels::round_up(sequences, step), most);
}

/// Attention cuts up a few sequences by the room in their table, but many by their own lengths.
int padded_table_tokens(int longest, int sequences) {
  constexpr int kFew = 8;
  std::int64_t tokens = power_of_two_from(std::max(kLeastTableTokens, 32 * sequences));
  while (tokens < longest) tokens *= sequences <= kFew ? 2 : 4;
  return static_cast<int>(std::min<std::int64_t>(tokens, 1 << 30));
}

int longest_of(std::span<const Chunk> chunks) {
  int longest = 0;
  for (const Chunk& chunk : chunks) longest = std::max(longest, chunk.end + chunk.shift.most);
  return longest;
}

}  // namespace

StepShape StepShapes::of(std::span<const Chunk> chunks, std::span<const Query> queries,
                         bool may_pad) const {
  const StepShape own = exact(chunks, queries, 1);
  if (!may_pad || own.tokens != own.sequences || own.rows != own.sequences) return own;
  StepShape shape = padded(own.sequences, longest_of(chunks));
  shape.top_width = own.top_width;
  shape.rest = own.rest;
  return shape;
}

StepShape StepShapes::of(const DraftStep& step) const {
  StepShape shape = exact(step.chunks, step.queries, step.passes);
  shape.kind = StepKind::kDraft;
  shape.next_tokens = 0;
  return shape;
}

std::vector<StepShape> StepShapes::usual() const {
  std::vector<StepShape> shapes;
  for (int sequences = 1; sequences <= setup_.max_sequences; ++sequences) {
    if (padded_sequences(sequences, setup_.max_sequences) != sequences) continue;
    for (int longest = 1; longest <= setup_.memory.positions;
         longest = padded_table_tokens(longest, sequences) + 1) {
      const StepShape plain = padded(sequences, longest);
      if (sequences == 1 && setup_.speculation) add_rounds(plain, shapes);
      shapes.push_back(plain);
    }
  }
  std::ranges::reverse(shapes);
  return shapes;
}

StepShape StepShapes::exact(std::span<const Chunk> chunks, std::span<const Query> queries,
                            int passes) const {
  StepShape shape = padded(1, longest_of(chunks) + passes - 1);
  shape.passes = passes;
  shape.sequences = static_cast<int>(chunks.size());
  shape.rows = static_cast<int>(queries.size());
  shape.tokens = 0;
  for (const Chunk& chunk : chunks) {
    shape.tokens += chunk.end - chunk.begin;
    if (chunk.drafts() > 0) shape.kind = StepKind::kVerify;
  }
  if (shape.next_tokens > 0) shape.next_tokens = shape.tokens;
  for (const Query& query : queries)
    shape.top_width = std::max(shape.top_width, query.settings.top_logprobs);
  shape.rest = words_of_rules(queries, setup_.info.vocab_size);
  return shape;
}

StepShape StepShapes::padded(int sequences, int longest) const {
  const int count = padded_sequences(sequences, setup_.max_sequences);
  return {.next_tokens = setup_.speculation && setup_.speculation->drafter ? count : 0,
          .tokens = count,
          .sequences = count,
          .rows = count,
          .top_width = std::min(kUsualTopWidth, setup_.limits.max_logprobs),
          .tables = setup_.cache.tables(),
          .table_width = table_width(padded_table_tokens(longest, count))};
}

int StepShapes::table_width(int tokens) const {
  return kernels::ceil_div(std::min(tokens, setup_.memory.positions), setup_.memory.page_size);
}

void StepShapes::add_rounds(const StepShape& plain, std::vector<StepShape>& shapes) const {
  const Speculation& speculation = setup_.speculation.value();
  for (int drafts = speculation.is_adaptive ? 1 : speculation.drafts;
       drafts <= speculation.drafts && drafts < speculation.most_tokens; ++drafts) {
    if (!is_usual_count(drafts, speculation.drafts)) continue;
    StepShape shape = plain;
    shape.kind = StepKind::kVerify;
    shape.tokens = shape.rows = 1 + drafts;
    shape.next_tokens *= shape.tokens;
    shapes.push_back(shape);
    if (!speculation.has_network()) continue;
    shape.kind = StepKind::kDraft;
    shape.next_tokens = 0;
    shape.rows = drafts;
    if (!speculation.mask_token()) {
      shape.passes = drafts;
      shape.tokens = speculation.model ? 2 : 1;
    }
    shapes.push_back(shape);
  }
}

}  // namespace fulmen::engine

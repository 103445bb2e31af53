#include "engine/runner/round_writer.h"

#include <algorithm>

#include "engine/runner/step_writer.h"
#include "engine/speculative/ngram.h"

namespace fulmen::engine {
namespace {

using kernels::Patch;

class Patches {
 public:
  explicit Patches(const StepInputs& to) : to_(to), count_(*row_of(to.patch_count) = 0) {}

  void add(Patch::Kind kind, const void* word, int place, int source = 0) {
    const auto index = static_cast<const std::int32_t*>(word) - row_of(to_.tokens);
    *row_of<Patch>(to_.patches, count_++) = {kind, static_cast<int>(index), place, source};
  }

  void shift(const void* word, const Chunk& chunk) {
    if (chunk.shift.place >= 0) add(Patch::Kind::kShift, word, chunk.shift.place);
  }

  /// The chunk is the step's sequence `index`.
  void shift_positions(const Chunk& chunk, int index) {
    const int first = *row_of(to_.cu_seqlens, index);
    for (int i = 0; i < chunk.end - chunk.begin; ++i)
      shift(row_of(to_.positions, first + i), chunk);
    shift(row_of(to_.lengths, index), chunk);
  }

  void shift_query(const Chunk& chunk, int row) {
    const auto& settings = *row_of<kernels::SamplingRow>(to_.rules.settings, row);
    shift(&settings.draw, chunk);
    shift(&settings.uncounted, chunk);
  }

 private:
  const StepInputs& to_;
  std::int32_t& count_;
};

/// The positions of a sequence that a lookup reads from the host. Its last token is a stand-in.
kernels::Range known_text(const Chunk& chunk) {
  const int end = chunk.sequence->size() - 1;
  const bool is_open = chunk.drafts() > 0 && chunk.sequence->drafts.front() < 0;
  return {is_open ? std::max(end - kFarthestMatch, 0) : end, end};
}

}  // namespace

std::int64_t words_of_lookups(std::span<const Chunk> chunks) {
  std::int64_t words = 0;
  for (const Chunk& chunk : chunks) words += known_text(chunk).size();
  return words;
}

void write_lookups(std::span<const Chunk> chunks, HistoryPlaces history, std::int64_t offset,
                   const StepInputs& to) {
  for (int index = 0; const Chunk& chunk : chunks) {
    auto& lookup = *row_of<kernels::NgramLookup>(to.lookups, index++) = {};
    const kernels::Range known = known_text(chunk);
    if (known.empty()) continue;
    const Sequence& sequence = *chunk.sequence;
    lookup = {.drafts = chunk.drafts(),
              .drafts_at = history.drafts - 1 - sequence.drafts.front(),
              .known_at = static_cast<int>(offset),
              .known = known.size(),
              .place = chunk.shift.place,
              .source = history.last - 1 - sequence.token(known.end)};
    Chunk{chunk.sequence, known.begin, known.end}.copy_tokens(row_of(to.rest, offset));
    offset += known.size();
  }
}

void patch_drafting(const DraftStep& step, HistoryPlaces history, const StepInputs& to) {
  Patches patches(to);
  const auto rows = static_cast<int>(step.queries.size());
  const auto count = static_cast<int>(step.chunks.size());
  for (int index = 0; index < count; ++index) {
    const Chunk& chunk = step.chunks[index];
    if (chunk.shift.place < 0) continue;
    const std::int32_t* first = row_of(to.tokens, *row_of(to.cu_seqlens, index));
    // A draft model gets the token before the last too.
    const std::int32_t* last = *first < 0 ? first : first + 1;
    const int source = history.last - 1 - *last;
    patches.add(Patch::Kind::kToken, last, chunk.shift.place, source);
    if (last != first) patches.add(Patch::Kind::kTokenBefore, first, chunk.shift.place, source);
    patches.shift_positions(chunk, index);
    if (!step.feature_rows.empty()) patches.shift(row_of(to.feature_rows, index), chunk);
    for (int earlier = 0; earlier + 1 < step.passes; ++earlier) {
      patches.shift(row_of(to.later_positions, earlier) + index, chunk);
      patches.shift(row_of(to.later_lengths, earlier) + index, chunk);
    }
    for (int query = index * (rows / count); query < (index + 1) * (rows / count); ++query)
      patches.shift_query(chunk, row_of_query(query, rows, step.passes));
  }
}

void patch_verifying(std::span<const Chunk> chunks, HistoryPlaces history, const StepInputs& to) {
  Patches patches(to);
  for (int index = 0; const Chunk& chunk : chunks) {
    const int first = *row_of(to.cu_seqlens, index);
    for (int row = first; row <= first + chunk.drafts(); ++row) {
      if (const std::int32_t* token = row_of(to.tokens, row); *token < 0 && row == first) {
        patches.add(Patch::Kind::kToken, token, chunk.shift.place, history.last - 1 - *token);
      } else if (*token < 0) {
        patches.add(Patch::Kind::kToken, token, -1, history.drafts - 1 - *token);
      }
      patches.shift_query(chunk, row);
    }
    patches.shift_positions(chunk, index);
    *row_of(to.longest, index) = chunk.sequence->longest;
    *row_of<kernels::ReplayRow>(to.replays, index) = {.initial_slot = chunk.initial_slot(),
                                                      .final_slot = chunk.final_slot(),
                                                      .snapshot_slot = chunk.spare_slot()};
    *row_of(to.final_slots, index++) = kNoPage;
  }
}

}  // namespace fulmen::engine

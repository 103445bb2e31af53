// What the scheduler and the completions ask of one run of the model.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/kv_cache/sequence.h"
#include "kernels/params/sampling.h"

namespace fulmen::engine {

/// Positions [begin, end) of a sequence, which may reach into its drafts.
struct Chunk {
  Sequence* sequence;
  int begin;
  int end;

  [[nodiscard]] int drafts() const { return std::max(end - sequence->size(), 0); }
  void copy_tokens(std::int32_t* to) const {
    const int own = end - drafts();
    for (int position = begin; position < own; ++position) *to++ = sequence->token(position);
    std::copy_n(sequence->drafts.begin(), drafts(), to);
  }
  /// From position 0 to `end` or further. Those that no token of the chunk sees may be kNoPage.
  [[nodiscard]] std::span<const std::int32_t> pages(int table) const {
    return sequence->allocation.tables[table].pages;
  }
  /// The slots of recurrent state that it reads and writes. No other chunk of its step touches the
  /// second. With drafts it writes none, as it isn't known yet how many will stay.
  [[nodiscard]] int initial_slot() const { return sequence->allocation.state.initial; }
  [[nodiscard]] int final_slot() const {
    return drafts() == 0 ? sequence->allocation.state.final : kNoPage;
  }
};

/// A bit for each token that may be chosen. Null allows all.
using Mask = std::shared_ptr<const std::vector<std::uint32_t>>;

/// Where the sampler's history keeps the token of a step's query `row`. Steps take the turns 0 and
/// 1, so that one can read the tokens of the last while it writes its own.
constexpr int history_place(int row, int turn) { return 2 * row + turn; }

/// A token of the step whose logits are wanted.
struct Query {
  int token = 0;  ///< Counted through the step's chunks.
  kernels::SamplingRow settings;
  std::vector<kernels::TokenAdjustment> adjustments;
  Mask mask;
};

/// What a drafter is asked. After the first pass, over the chunks, each further one takes the token
/// that the last has chosen for each sequence.
struct DraftStep {
  std::vector<Chunk> chunks;
  std::vector<std::int32_t> tokens;  ///< In the place of the chunks' own.
  /// For each chunk, the token of the model's last step whose features it starts from.
  std::vector<std::int32_t> feature_rows;
  int passes = 1;
  std::vector<Query> queries;  ///< Equally many for each pass, or none.
};

/// Some tokens of the last step, which take a sequence's recurrent state from one slot to another.
struct Replay {
  kernels::Range tokens;
  int initial_slot;
  int final_slot;
};

}  // namespace fulmen::engine

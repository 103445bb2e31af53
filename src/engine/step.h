// What the scheduler and the completions ask of one run of the model.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/kv_cache/sequence.h"
#include "kernels/params/sampling.h"

namespace fulmen::engine {

/// Positions [begin, end) of a sequence.
struct Chunk {
  Sequence* sequence;
  int begin;
  int end;

  void copy_tokens(std::int32_t* to) const {
    for (int position = begin; position < end; ++position) *to++ = sequence->token(position);
  }
  /// From position 0 to `end` or further. Those that no token of the chunk sees may be kNoPage.
  [[nodiscard]] std::span<const std::int32_t> pages(int table) const {
    return sequence->allocation.tables[table].pages;
  }
  /// The slots of recurrent state that it reads and writes. No other chunk of its step touches the
  /// second.
  [[nodiscard]] int initial_slot() const { return sequence->allocation.state.initial; }
  [[nodiscard]] int final_slot() const { return sequence->allocation.state.final; }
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

}  // namespace fulmen::engine

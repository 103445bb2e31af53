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

/// The device moves a chunk on by the drafts that its sequence accepts in the running round.
struct Shift {
  int place = -1;  ///< Of the sequence in that round, if there is one.
  int most = 0;
};

/// Positions [begin, end) of a sequence, which may reach into its drafts.
struct Chunk {
  Sequence* sequence;
  int begin;
  int end;
  Shift shift = {};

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
  /// second.
  [[nodiscard]] int initial_slot() const { return sequence->allocation.state.initial; }
  [[nodiscard]] int final_slot() const { return sequence->allocation.state.final; }
  /// In a round, where it may leave a snapshot.
  [[nodiscard]] int spare_slot() const {
    const std::vector<int>& spares = sequence->allocation.state.spares;
    return spares.empty() ? kNoPage : spares.back();
  }
};

/// A bit for each token that may be chosen. Null allows all.
using Mask = std::shared_ptr<const std::vector<std::uint32_t>>;

/// A token of the step whose logits are wanted.
struct Query {
  int token = 0;  ///< Counted through the step's chunks.
  /// `uncounted_at` counts the last step's queries, and `drafts_at` this step's drafts.
  kernels::SamplingRow settings;
  std::vector<kernels::TokenAdjustment> adjustments;
  Mask mask;
  bool keeps_adjustments = false;  ///< Those of the query before, in the place of its own.
};

/// What a drafter is asked. After the first pass, over the chunks, each further one takes the token
/// that the last has chosen for each sequence.
struct DraftStep {
  std::vector<Chunk> chunks;
  std::vector<std::int32_t> tokens;  ///< In the place of the chunks' own.
  /// For each chunk, the token of the model's last step whose features it starts from.
  std::vector<std::int32_t> feature_rows;
  int passes = 1;
  /// Equally many for each chunk, in order, or none. The draft -1 - i stands for query i's token.
  std::vector<Query> queries;
  bool is_collected = false;
};

}  // namespace fulmen::engine

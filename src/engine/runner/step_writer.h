// Writes a step's inputs, in the host's memory, where StepInputs lays them out.
#pragma once

#include <cstdint>
#include <span>

#include "engine/runner/shared_prefix.h"
#include "engine/runner/step_layout.h"
#include "engine/step.h"

namespace fulmen::engine {

/// For tensors of 32-bit words. It is called many times for each sequence, and so makes no view.
template <typename T = std::int32_t>
T* row_of(const TensorView& host, std::int64_t row = 0) {
  return reinterpret_cast<T*>(static_cast<std::int32_t*>(host.data) + row * host.strides[0]);
}

/// A draft step's queries come by sequence, and its rows go by pass.
constexpr int row_of_query(int query, int rows, int passes) {
  return query % passes * (rows / passes) + query / passes;
}

/// The words of StepInputs::rest that these queries take.
std::int64_t words_of_rules(std::span<const Query> queries, int vocabulary);

void write_batch(std::span<const Chunk> chunks, const StepInputs& to);
void write_runs(std::span<const Chunk> chunks, std::span<const SharingRun> runs, int page_size,
                const StepInputs& to);
void write_queries(std::span<const Query> queries, int passes, HistoryPlaces history,
                   const StepInputs& to);
void write_next_tokens(std::span<const Chunk> chunks, std::span<const Query> queries,
                       const StepInputs& to);
/// The sequences from `first` on get one token each, in a `page` that no other reads.
void write_padding(int first, int page, const StepInputs& to);
void write_drafts(const DraftStep& step, const StepInputs& to);

}  // namespace fulmen::engine

// Writes what the device needs to finish a round's inputs by itself: the tokens that the host
// doesn't know yet, and how far the round before has moved each sequence. These come after the
// writers of step_writer.h.
#pragma once

#include <cstdint>
#include <span>

#include "engine/runner/step_layout.h"
#include "engine/step.h"

namespace fulmen::engine {

/// The words of StepInputs::rest that `write_lookups` takes.
std::int64_t words_of_lookups(std::span<const Chunk> chunks);
/// For the n-gram drafts that the host has left open. Their texts go from `offset` of the rest on.
void write_lookups(std::span<const Chunk> chunks, HistoryPlaces history, std::int64_t offset,
                   const StepInputs& to);

void patch_drafting(const DraftStep& step, HistoryPlaces history, const StepInputs& to);
/// It also moves the writing of recurrent states from the model's pass to the replay.
void patch_verifying(std::span<const Chunk> chunks, HistoryPlaces history, const StepInputs& to);

}  // namespace fulmen::engine

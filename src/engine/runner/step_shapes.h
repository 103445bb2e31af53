// Gives each step its shape. Decode steps are padded to a few, so that a graph of each can be made
// beforehand.
#pragma once

#include <span>
#include <vector>

#include "engine/runner/step_layout.h"
#include "engine/setup.h"
#include "engine/step.h"

namespace fulmen::engine {

class StepShapes {
 public:
  /// `setup` must outlive it.
  explicit StepShapes(const Setup& setup) : setup_(setup) {}

  /// These leave out adapters, shared prefixes and the texts of lookups.
  [[nodiscard]] StepShape of(std::span<const Chunk> chunks, std::span<const Query> queries,
                             bool may_pad) const;
  [[nodiscard]] StepShape of(const DraftStep& step) const;

  /// All those of padded steps, the largest first, and those of one sequence's rounds. Rounds of
  /// more sequences have too many.
  [[nodiscard]] std::vector<StepShape> usual() const;

 private:
  [[nodiscard]] StepShape exact(std::span<const Chunk> chunks, std::span<const Query> queries,
                                int passes) const;
  [[nodiscard]] StepShape padded(int sequences, int longest) const;
  [[nodiscard]] int table_width(int tokens) const;
  void add_rounds(const StepShape& plain, std::vector<StepShape>& shapes) const;

  const Setup& setup_;
};

}  // namespace fulmen::engine

// Plans the tiles of varlen batches: sequences whose lengths or offsets only the GPU knows. See
// tile_scheduler.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/tile_scheduler.h"
#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

inline bool needs_plan(const AttentionProblem& problem) {
  return problem.packed() || problem.q_offsets.data != nullptr;
}

/// How sequences are cut: into tiles of so many queries, or of so many keys.
struct Cut {
  enum class Along : std::uint8_t { kQueries, kKeys };
  Along along;
  int rows;
};

/// The most tiles that one head of all the sequences can have.
inline std::int64_t most_tiles(const AttentionProblem& problem, Cut cut) {
  const int rows = cut.along == Cut::Along::kQueries ? problem.q_rows : problem.k_rows;
  if (problem.packed()) return std::int64_t{rows} / cut.rows + sequence_count(problem);
  return std::int64_t{problem.batch} * ceil_div(rows, cut.rows);
}

/// 0 when no plan is needed.
inline std::size_t plan_bytes(const AttentionProblem& problem, Cut cut) {
  return needs_plan(problem) ? (most_tiles(problem, cut) + 1) * sizeof(PlanSlot) : 0;
}

/// Queues the making of a plan in plan_bytes of `memory`. Offsets that make sequences overlap may
/// ask for more tiles than fit; those are dropped.
Plan* make_plan(const AttentionProblem& problem, Cut cut, void* memory, const Launch& launch);

}  // namespace fulmen::kernels::cuda

// What the host can tell of a problem's work, to choose kernels by. It never affects a result
// beyond rounding, so lengths and offsets that only the GPU knows are estimated.
#pragma once

#include <cstdint>

#include "kernels/sequence.h"

namespace fulmen::kernels::cuda {

struct Workload {
  int q_len = 0;
  int keys_per_query = 0;  ///< Seen by the middle query.
};

/// Packed sequences are taken to be all alike.
inline Workload typical_workload(const AttentionProblem& problem) {
  const int sequences = problem.packed() ? max(problem.batch, 1) : 1;
  AttentionProblem alike;
  alike.batch = 1;
  alike.q_rows = max(problem.q_rows / sequences, 1);
  alike.k_rows = problem.k_rows / sequences;
  alike.q_offset = problem.q_offset;
  alike.has_q_offset = problem.has_q_offset;
  alike.window_left = problem.window_left;
  alike.window_right = problem.window_right;
  const int middle = alike.q_rows / 2;
  return {alike.q_rows, sequence_at(alike, 0).keys_seen_by_any({middle, middle + 1}).size()};
}

}  // namespace fulmen::kernels::cuda

// How sequences are cut into chunks, and how the chunks are numbered.
//
// Packed lengths are known only on the device. So each sequence's numbers start at a place that
// follows from its offset alone, and a few numbers stay unused. Even an empty sequence has one.
#pragma once

#include "kernels/params/linear_attention.h"

namespace fulmen::kernels::cuda {

inline constexpr int kChunkRows = 64;

FULMEN_HOST_DEVICE int chunks_of_each(const Sequences& sequences) {
  return max(ceil_div(sequences.rows, kChunkRows), 1);
}

FULMEN_HOST_DEVICE int first_chunk(const Sequences& sequences, int sequence) {
  if (!sequences.packed()) return sequence * chunks_of_each(sequences);
  return clamped(sequences.offsets[sequence], 0, sequences.rows) / kChunkRows + sequence;
}

/// How many numbers there are.
FULMEN_HOST_DEVICE int chunk_count(const Sequences& sequences) {
  if (!sequences.packed()) return sequences.count * chunks_of_each(sequences);
  return sequences.count > 0 ? sequences.rows / kChunkRows + sequences.count : 0;
}

/// The rows of a sequence's chunk: none past its end.
FULMEN_HOST_DEVICE Span chunk_of(const Span& sequence, int index) {
  const int begin = sequence.rows.begin + index * kChunkRows;
  return {sequence.batch, {begin, min(begin + kChunkRows, sequence.rows.end)}};
}

#ifdef __CUDACC__

struct ChunkPlace {
  int sequence;
  int index;  ///< In the sequence. An unused number's is negative, or past the end.
};

/// For a whole warp, which searches 32 ways at a time.
__device__ __forceinline__ ChunkPlace find_chunk(const Sequences& sequences, int chunk) {
  if (!sequences.packed()) {
    return {chunk / chunks_of_each(sequences), chunk % chunks_of_each(sequences)};
  }
  int first = 0;
  for (int count = sequences.count; count > 1;) {
    const int step = ceil_div(count, 32);
    const int probe = static_cast<int>(threadIdx.x % 32) * step;
    const bool reached = probe < count && first_chunk(sequences, first + probe) <= chunk;
    const int skipped = max(__popc(__ballot_sync(~0U, reached)) - 1, 0) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return {first, chunk - first_chunk(sequences, first)};
}

#endif

}  // namespace fulmen::kernels::cuda

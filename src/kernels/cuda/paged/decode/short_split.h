// Whether a decode step takes the short kernel, and how that cuts its keys.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/portable.h"

namespace fulmen::kernels::cuda {

/// Blocks of the short kernel, or of the decode kernel, on a multiprocessor.
inline constexpr int kDecodeBlocks = 2;

/// For each sequence and key/value head.
struct ShortSplit {
  int parts = 0;  ///< 0 if the call is not for that kernel.
  /// Whether the parts' blocks are a cluster, and then a power of two. Otherwise a second kernel
  /// merges their results.
  bool clustered = false;
  /// A sequence with drafts has more rows than a block takes. Each tile of them reads the keys
  /// anew, but from L2.
  int tiles = 1;
};

/// `steps` is what one block would need for a sequence that fills its row of the table, and `heads`
/// counts the key/value heads of all sequences.
///
/// The kernel doesn't balance sequences, so it must be quick even for such a one. A cluster saves a
/// launch, but its blocks share one group of multiprocessors, which reads only a fifth as fast as
/// the whole GPU.
inline ShortSplit short_split(int steps, std::int64_t heads, int multiprocessors,
                              bool has_clusters = true, int tiles = 1) {
  constexpr int kMostSteps = 8;
  constexpr int kMostClusteredSteps = 2;
  constexpr int kLargestCluster = 8;
  constexpr int kMostParts = 32;  // A warp merges them.
  heads *= tiles;
  const auto room = static_cast<int>(kDecodeBlocks * multiprocessors / heads);
  const int parts = min(min(room, steps), kMostParts);
  if (steps > kMostSteps * parts) return {};
  const int largest =
      tiles > 1 ? clamped(room / kDecodeBlocks, 1, kLargestCluster) : kLargestCluster;
  const auto cluster = static_cast<int>(std::bit_floor(static_cast<unsigned>(min(parts, largest))));
  const bool few =
      has_clusters && steps <= kMostClusteredSteps * cluster && heads * cluster <= multiprocessors;
  if (parts == 1 || few) return {cluster, true, tiles};
  // As few parts as take the same number of steps.
  return {ceil_div(steps, ceil_div(steps, parts)), false, tiles};
}

}  // namespace fulmen::kernels::cuda

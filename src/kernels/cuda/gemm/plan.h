// Which kernel runs a GEMM on a GPU, and how its work is cut. ops/gemm/plan.h makes the choice.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/gemm/tiles.h"

namespace fulmen::kernels::cuda {

enum class GemmKernel : std::uint8_t { kSimt, kGemv, kSm80, kLargeM, kSmallM, kMediumM, kTinyM };

/// kSimt and kGemv have no choices, and read none of the other members.
struct GemmPlan {
  GemmKernel kernel = GemmKernel::kSimt;
  int tile_m = 0;  ///< A tile's rows of a.
  int tile_n = 0;  ///< Its rows of b.
  /// On Hopper two blocks may pair up, along M or along N. They work on neighbouring tiles, and
  /// each multicasts half of the operand that they share. Below, a pair counts as one block and one
  /// tile.
  int pair_m = 1;
  int pair_n = 1;
  int tiles = 0;
  int k_tiles = 0;
  int blocks = 0;

  /// Split-K. The first `whole_tiles` are not split, and each of the others has `splits` parts,
  /// which are always added in the order of K.
  int whole_tiles = 0;
  int splits = 1;
  /// kLargeM: the length of all parts but the first (sm90/large_m/split_k.h).
  int helper_k_tiles = 0;
  /// kLargeM: a block sums a whole tile in this many parts, for the bits of a kSmallM with as many
  /// splits.
  int serial_splits = 1;

  /// How many K tiles of b a block prefetches to L2 while the kernel before still runs.
  int early_k_tiles = 0;
  /// kSmallM: whether a block keeps others off its multiprocessor.
  bool exclusive = false;
  /// All but kSmallM: the depth of the pipeline.
  int stages = 0;
  std::size_t workspace_bytes = 0;

  /// 1 if blocks are paired, else 0.
  [[nodiscard]] FULMEN_HOST_DEVICE int paired() const { return pair_m + pair_n - 2; }
  [[nodiscard]] FULMEN_HOST_DEVICE int split_tiles() const { return tiles - whole_tiles; }
};

/// The K tiles of one of so many equal parts.
FULMEN_HOST_DEVICE Range split_k_tiles(int k_tiles, int split, Divisor splits) {
  return {split * k_tiles / splits, (split + 1) * k_tiles / splits};
}

}  // namespace fulmen::kernels::cuda

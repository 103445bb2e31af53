// The builds of the kernel for wide heads.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/backward_workspace.h"
#include "kernels/cuda/attention/sm90/query_tiles.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::sm90::d512 {

/// What a launch computes. 64 rows of one result fill half of a multiprocessor's registers.
enum class Result : std::uint8_t { kOut, kDq, kDk, kDv };

/// The rows of a tile, and of each block that it meets.
inline constexpr int kRows = kGroupRows;
inline constexpr TileShape kTile{kRows, kRows};
/// dk and dv are a launch each.
inline constexpr cuda::BackwardCuts kCuts{kRows, kRows, kRows, kRows, 0, 2};
/// Rows are loaded and multiplied in slices of this many columns, as many as their dim needs.
inline constexpr int kSliceColumns = 128;
inline constexpr int kMostSlices = kMaxWideHeadDim / kSliceColumns;
/// Those that a plain build keeps in registers. A narrower q or k is padded to as many.
inline constexpr int kRegisterSlices = 2;
/// The warpgroups that hold the result.
inline constexpr int kAdders = 2;

struct Config {
  Result result = Result::kOut;
  int register_slices = 0;  ///< Of the tile's Q or K, which the scorer keeps in registers.
  int scored_stages = 0;
  int added_stages = 0;    ///< For each adder.
  bool score_mod = false;  ///< Whether scores go through the score modifier of
                           ///< attention/score_mod/score_mod.cuh.

  [[nodiscard]] constexpr bool holds_keys() const {
    return result == Result::kDk || result == Result::kDv;
  }
  /// The scorer's products: S, and for some results dP.
  [[nodiscard]] constexpr int products() const {
    return result == Result::kDq || result == Result::kDk ? 2 : 1;
  }
  [[nodiscard]] constexpr int shared_slices() const {
    return products() * kMostSlices - register_slices;
  }
};

/// Shared memory has room for 13 slices, or for 12 and the score modifier's windows.
constexpr Config config_for(Result result, bool score_mod) {
  const bool two = Config{result}.products() == 2;
  if (score_mod) return {result, 0, two ? 2 : 4, two ? 1 : 2, true};
  return two ? Config{result, kRegisterSlices, 5, 1} : Config{result, kRegisterSlices, 5, 3};
}

}  // namespace fulmen::kernels::sm90::d512

// The sum that makes the gradient of the bias. Free of CUDA's headers.
//
// That gradient is the final scores', summed where the bias is broadcast. A kernel takes tiles of
// it, whose terms are the tiles of scores that add to them. Where that would leave the GPU idle,
// the terms are cut into parts. The order of the sum is fixed.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

inline constexpr int kBiasTile = 64;

/// Counts along the axes of the scores. Queries and keys count in tiles.
struct ScoreAxes {
  int batch, heads, queries, keys;

  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t count() const {
    return std::int64_t{batch} * heads * queries * keys;
  }

  /// The place with that number; keys run fastest.
  [[nodiscard]] FULMEN_HOST_DEVICE ScoreAxes at(std::int64_t number) const {
    const std::int64_t band = number / keys;
    const auto plane = static_cast<int>(band / queries);
    return {plane / heads, plane % heads, static_cast<int>(band % queries),
            static_cast<int>(number % keys)};
  }
};

struct BiasArguments {
  AttentionProblem problem;
  ScoreModParams mod_params;
  HeadTensor q, k, v, dout;
  QueryStatistics statistics;
  ScoreAxes tiles, terms;  ///< On each axis, one of the two has 1.
  int queries, keys;       ///< Of the gradient; 1 where it is summed.
  int parts;
  ScoreTensor target;
  std::int64_t part_stride;
};

/// A backend's faster kernel, which returns false for a call that it doesn't take.
using BiasKernel = bool (*)(const BiasArguments&, const Launch&);

}  // namespace fulmen::kernels::cuda

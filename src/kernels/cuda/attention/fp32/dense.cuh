// What the forward and the backward kernel have in common.
#pragma once

#include "kernels/cuda/attention/fp32/mainloop.cuh"
#include "kernels/cuda/attention/score_mod/score_mod.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/tile_grid.h"
#include "kernels/cuda/device/launch.cuh"

namespace fulmen::kernels::fp32 {

/// Whether a call can take the narrow builds. The others have the score modifier of
/// attention/score_mod/score_mod.cuh.
inline bool is_narrow(const AttentionProblem& problem, const ScoreModParams& mod_params) {
  return max(problem.head_dim, mod_params.value_dim) <= kPanelColumns &&
         !mod_params.modifies_scores();
}

/// The score modifiers come first in shared memory.
template <bool kKeys>
using Mod = cuda::ScoreMod<kStepRows, kKeys, cuda::ScoreClass::kAll, true>;
template <Config kConfig, bool kKeys>
inline constexpr int kScoreModBytes = kConfig.narrow() ? 0 : cuda::kPanelWarps * sizeof(Mod<kKeys>);

template <bool kKeys>
FULMEN_DEVICE Mod<kKeys>& own_mod() {
  return cuda::dynamic_shared<Mod<kKeys>[cuda::kPanelWarps]>()[threadIdx.x / 32];
}

/// A launch's blocks: one for each slice of each tile.
struct SlicedGrid {
  cuda::TileGrid tiles;
  int slices;
  bool resident;  ///< From the SharedPlan.

  [[nodiscard]] int size() const { return tiles.size() * slices; }
  FULMEN_DEVICE int slice() const { return static_cast<int>(blockIdx.x % slices); }

  template <bool kKeys>
  FULMEN_DEVICE cuda::GridTile open() const {
    cuda::pdl_trigger();
    cuda::pdl_wait();
    return tiles.at<kKeys>(static_cast<int>(blockIdx.x / slices));
  }
};

/// Stores a warp's 16 rows of a slice, each times its factor.
template <int kWidth>
FULMEN_DEVICE void store_sums(const Sums<kWidth>& sums, const float (&factors)[2],
                              const HeadTensor& target, int dim, const cuda::RowPlace& place) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = cuda::fragment_row(cuda::lane_index(), half);
    if (row >= place.rows || place.column >= dim) continue;
    float* start = target.at<float>(place.batch, place.row + row, place.head);
    sums.store_row(half, factors[half], start + place.column * target.dim_stride, target.dim_stride,
                   dim - place.column);
  }
}

}  // namespace fulmen::kernels::fp32

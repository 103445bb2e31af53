// What the GEMM kernels do with K tiles: load them, and promote 8-bit accumulators to fp32.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/device/sm90/tma.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/config.h"
#include "kernels/cuda/gemm/sm90/operand.h"

namespace fulmen::kernels::sm90 {

/// One K tile of so many rows. A SharedTile counts columns of 16 bits, whatever T is.
template <typename T, int kRows>
using KTiles = SharedTile<T, kRows, kKTileBytes / 2>;

/// The result of an epilogue with no branch on its dtype (has_plain_result).
template <typename T>
using PlainResult = std::conditional_t<sizeof(T) == 2, T, __nv_bfloat16>;

/// Where a panel starts, in an OperandMap's coordinates.
struct KTilePlace {
  int inner, outer, batch;

  FULMEN_DEVICE KTilePlace(const OperandMap& operand, int index, int row, int k)
      : inner(operand.transposed ? row : k),
        outer(operand.transposed ? k : row),
        batch(operand.batched ? index : 0) {}
};

FULMEN_DEVICE void load_panel(std::uint32_t target, const OperandMap& operand, KTilePlace place,
                              Barrier& barrier, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&operand.map), "r"(place.inner), "r"(place.outer), "r"(place.batch),
      "r"(barrier.address()), "l"(static_cast<std::uint64_t>(reuse))
      : "memory");
}

/// The same to both blocks of a pair, whose barriers must both expect it.
FULMEN_DEVICE void multicast_panel(std::uint32_t target, const OperandMap& operand,
                                   KTilePlace place, Barrier& barrier, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(target),
      "l"(&operand.map), "r"(place.inner), "r"(place.outer), "r"(place.batch),
      "r"(barrier.address()), "h"(static_cast<std::uint16_t>(3 << (cluster_rank() & ~1))),
      "l"(static_cast<std::uint64_t>(reuse))
      : "memory");
}

/// 0 or 1. The blocks of a pair are neighbours in the grid, and so in their cluster.
FULMEN_DEVICE int place_in_pair(const GemmPlan& plan) {
  return static_cast<int>(blockIdx.x) & plan.paired();
}

/// The block's own tile of its pair's.
FULMEN_DEVICE TileOrder::Place own_tile(const GemmPlan& plan, TileOrder::Place pair) {
  const int place = static_cast<int>(blockIdx.x);
  return {pair.batch, pair.row * plan.pair_m + (place & (plan.pair_m - 1)),
          pair.column * plan.pair_n + (place & (plan.pair_n - 1))};
}

/// A pair's producers write to each other's stages, so a stage is empty once the consumer warps of
/// both blocks have released it. A producer must drain its ring, to outlive those arrivals.
FULMEN_DEVICE int stage_releases(const GemmPlan& plan, int warps) {
  return arrivals_of(warps) + plan.paired() * warps;
}

FULMEN_DEVICE void release_stage(Barrier& empty, bool paired) {
  empty.arrive_as_warp();
  empty.arrive_at(paired ? cluster_rank() ^ 1 : 0, paired && cuda::lane_index() == 0);
}

template <int kStages>
FULMEN_DEVICE void release_stage(Cursor<kStages>& ring, bool paired) {
  release_stage(ring.empty(), paired);
  ring.advance();
}

/// Brings a panel to L2. That is safe while the kernel before may still write it, as every write
/// goes through L2 too.
FULMEN_DEVICE void prefetch_panel(const OperandMap& operand, KTilePlace place) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&operand.map),
               "r"(place.inner), "r"(place.outer), "r"(place.batch)
               : "memory");
}

/// One operand's scales for a K tile. Rows past the operand's end get its last row's.
struct KTileScales {
  const OperandScale& scale;
  int rows;
  int batch;
  int k_tile;

  FULMEN_DEVICE float at(int row) const { return scale.at(batch, min(row, rows - 1), k_tile); }

  /// Whether the 64 rows from `first` on have one scale.
  FULMEN_DEVICE bool alike(int first) const {
    return scale.values == nullptr || scale.row_stride == 0 ||
           (scale.blocked_rows && first % kPanelRows == 0);
  }
};

/// Adds `part` to `sums`, from column `column` on.
template <int kColumns, int kWidth, typename Value>
FULMEN_DEVICE void promote(Accumulator<kColumns>& sums, int column,
                           const Accumulator<kWidth, Value>& part) {
#pragma unroll
  for (int i = 0; i < part.kSize; ++i) sums[column / 2 + i] += static_cast<float>(part[i]);
}

/// The same for kCount of the part's columns from `first` on, each times the scales of its row and
/// of its column. column_scale(j) is for column j of those.
template <int kCount, int kColumns, int kWidth, typename Value, typename ColumnScale>
FULMEN_DEVICE void promote_scaled(Accumulator<kColumns>& sums, int column,
                                  const Accumulator<kWidth, Value>& part, int first,
                                  const float (&row_scales)[2], const ColumnScale& column_scale) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const float scale = __fmul_rn(row_scales[cuda::fragment_half(i)],
                                  column_scale(cuda::fragment_column(cuda::lane_index(), i)));
    float& sum = sums[(column + first) / 2 + i];
    sum = fmaf(static_cast<float>(part[first / 2 + i]), scale, sum);
  }
}

}  // namespace fulmen::kernels::sm90

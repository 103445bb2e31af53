// Large GEMMs on Hopper.
//
// Algorithm. A block stays on its multiprocessor and works through tiles of the result. One thread
// loads K tiles of both operands; each consumer warpgroup sums 64 rows of the tile in registers,
// and finishes and stores them while the next tile's K tiles come in. Two more warps fetch the bias
// and scales of a tile while it is being summed. With groups, one more finds the tiles.
//
// Shared memory (layout.cuh). A ring of stages, each a K tile deep; two buffers of results for
// each warp; one tile's bias and scales.
//
// Barriers. The ring, the elements and the queue of tiles are Pipelines. With one more, the loader
// asks for the next tile of the groups.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"
#include "kernels/cuda/gemm/sm90/large_m/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/large_m/tile_iterator.cuh"
#include "kernels/cuda/gemm/sm90/launchers.h"

namespace fulmen::kernels::sm90 {

/// One thread's whole job.
template <bool kGrouped, typename T, GemmTile kTile>
FULMEN_DEVICE void load_operands(const LargeMArguments& arguments, LargeMShared<T, kTile>& shared) {
  using Shared = LargeMShared<T, kTile>;
  constexpr int kLookahead = 2;
  Cursor ring(shared.pipeline);
  for_each_tile<kGrouped, true, true>(arguments, shared, [&](const LargeMWork& tile) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < arguments.k_tiles; ++k_tile, ring.advance()) {
      auto& stage = shared.stages[ring.stage()];
      ring.wait_empty();
      if (kGrouped) shared.tile_wanted.arrive(k_tile == max(arguments.k_tiles - kLookahead, 0));
      ring.full().arrive_expecting((tile.row_panels + Shared::kPanels) * kPanelBytes);
      const int k = k_tile * (kKTileBytes / sizeof(T));
#pragma unroll
      for (int panel = 0; panel < kTile.groups; ++panel) {
        if (panel >= tile.row_panels) break;
        // A K tile past the group's end comes from past a's: zeros, which take the least power.
        const int row = tile.rows.begin + panel * kPanelRows;
        const bool spare = kGrouped && row >= tile.rows.end;
        load_panel(stage.left[panel].address(), arguments.a,
                   {arguments.a, tile.group, spare ? arguments.params.m : row, k}, ring.full(),
                   Reuse::kNormal);
      }
#pragma unroll
      for (int panel = 0; panel < Shared::kPanels; ++panel) {
        const std::uint32_t target = stage.right.address() + panel * kPanelBytes;
        const KTilePlace place(arguments.b, tile.group,
                               panel_row(arguments.params, tile.column, panel, Shared::kPanels), k);
        load_panel(target, arguments.b, place, ring.full(), Reuse::kNormal);
      }
    }
  });
}

/// The whole job of two warps.
template <bool kGrouped, typename T, GemmTile kTile>
FULMEN_DEVICE void load_scale_bias(const LargeMArguments& arguments,
                                   LargeMShared<T, kTile>& shared) {
  const GemmParams& params = arguments.params;
  const int thread = static_cast<int>(threadIdx.x) % kPanelRows;
  Cursor scale_bias(shared.scale_bias_pipeline);
  for_each_tile<kGrouped, false, true>(arguments, shared, [&](const GroupTile& tile) {
    scale_bias.wait_empty();
#pragma unroll
    for (int own = thread; own < kTile.rows(); own += kPanelRows) {
      const int row = min(tile.rows.begin + own, params.m - 1);
      shared.row_scales[own] = cuda::row_scale(params, tile.group, row);
    }
#pragma unroll 2
    for (int panel = 0; panel < shared.kPanels; ++panel) {
      const int column = panel_row(params, tile.column, panel, shared.kPanels) + thread;
      const auto found = cuda::ScaleBias::of(params, tile.group, min(column, params.n - 1));
      shared.column_scales[panel * kPanelRows + cuda::lane_order(thread)] = found.scale;
      shared.biases[panel * kPanelRows + cuda::lane_order(thread)] = found.bias;
    }
    scale_bias.full().arrive_as_warp();
    scale_bias.advance();
  });
}

/// With kPromoted, the tensor cores only make short sums, which are added up in fp32.
template <typename T, GemmTile kTile, bool kPromoted, bool kGrouped>
class LargeMConsumer {
 public:
  using Shared = LargeMShared<T, kTile>;

  FULMEN_DEVICE LargeMConsumer(const LargeMArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp), ring_(shared.pipeline) {}

  FULMEN_DEVICE void run() {
    Cursor scale_bias(shared_.scale_bias_pipeline);
    int stored = 0;
    for_each_tile<kGrouped, false, false>(arguments_, shared_, [&](const LargeMWork& tile) {
      sum_tile(tile);
      if (arguments_.has_scale_bias) scale_bias.wait_full();
      LargeMEpilogue<T, kTile, kGrouped>(arguments_, shared_, warp_, tile).run(sums_, stored);
      if (arguments_.has_scale_bias) scale_bias.release();
    });
    wait_stores_read();
  }

 private:
  /// Registers hold the tile's sums and one short sum of this many columns.
  static constexpr int kPartColumns = 128;
  using Part = Accumulator<kPartColumns, SumOf<T>>;
  using Ring = Cursor<Shared::kStages>;

  FULMEN_DEVICE void sum_tile(const LargeMWork& tile) {
    if (kGrouped && tile.row_panels <= warp_ / 4) return pass_over();
    if constexpr (!kPromoted) {
      sum_k_tiles(sums_, arguments_.k_tiles);
    } else if constexpr (sizeof(T) == 2) {
      sum_splits();
    } else {
      sums_.clear();
      if (std::is_integral_v<T> || cuda::has_k_scales(arguments_.params)) {
        sum_scaled_parts(tile);
      } else {
        sum_parts();
      }
    }
  }

  /// Leaves the tensor cores to the other warpgroup, when that one has all of the tile's rows.
  FULMEN_DEVICE void pass_over() {
#pragma unroll 1
    for (int k_tile = 0; k_tile < arguments_.k_tiles; ++k_tile) {
      ring_.wait_full();
      ring_.release();
    }
  }

  /// Gives the bits that the small-M kernel's cluster does.
  FULMEN_DEVICE void sum_splits() {
    sums_.clear();
#pragma unroll 1
    for (int split = 0; split < arguments_.splits; ++split) {
      Part part;
      sum_k_tiles(part, split_k_tiles(arguments_.k_tiles, split, arguments_.splits).size());
      promote(sums_, 0, part);
    }
  }

  template <typename Sums>
  FULMEN_DEVICE void sum_k_tiles(Sums& sums, int k_tiles) {
    if constexpr (sizeof(T) != 2) {
      sum_directly<false, false>(sums, k_tiles);
    } else if (!kGrouped && arguments_.a.transposed) {
      arguments_.b.transposed ? sum_directly<true, true>(sums, k_tiles)
                              : sum_directly<true, false>(sums, k_tiles);
    } else {
      arguments_.b.transposed ? sum_directly<false, true>(sums, k_tiles)
                              : sum_directly<false, false>(sums, k_tiles);
    }
  }

  /// A K tile's products are issued before those of the one before are waited for.
  template <bool kTransposedA, bool kTransposedB, typename Sums>
  FULMEN_DEVICE void sum_directly(Sums& sums, int k_tiles) {
    using Right = std::conditional_t<kTransposedB, SharedTile<T, kPanelRows, kTile.columns>,
                                     KTiles<T, kTile.columns>>;
    Ring running = ring_;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring_.advance()) {
      const auto& stage = shared_.stages[ring_.stage()];
      ring_.wait_full();
      wgmma_fence(sums);
      multiply(sums, Factor<KTiles<T, kPanelRows>, kTransposedA>(stage.left[warp_ / 4], 0, 0),
               Factor<Right, kTransposedB>(reinterpret_cast<const Right&>(stage.right), 0, 0),
               k_tile == 0 ? Sum::kReplace : Sum::kAdd);
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) running.release();
    }
    wgmma_wait<0>(sums);
    running.release();
  }

  FULMEN_DEVICE void issue_part(Part& part, const Ring& ring, int column, Sum sum) {
    const auto& stage = shared_.stages[ring.stage()];
    multiply(part, rows_of(stage.left[warp_ / 4]), rows_of(stage.right, column), sum);
  }

  /// While one warpgroup adds, the other has the tensor cores.
  FULMEN_DEVICE void sum_parts() {
    static_assert(kFp8Span == 2);
#pragma unroll 1
    for (int k_tile = 0; k_tile < arguments_.k_tiles; k_tile += kFp8Span) {
      Ring second = ring_.next();
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kPartColumns) {
        const bool last = column + kPartColumns == kTile.columns;
        Part part;
        if (column == 0) ring_.wait_full();
        wgmma_fence(part);
        issue_part(part, ring_, column, Sum::kReplace);
        wgmma_commit();
        if (column == 0) second.wait_full();
        wgmma_fence();
        issue_part(part, second, column, Sum::kAdd);
        wgmma_commit();
        if (last) {
          wgmma_wait<1>();
          ring_.release();
        }
        wgmma_wait<0>(part);
        if (last) ring_.release();
        promote(sums_, column, part);
        hold(sums_);
      }
    }
  }

  FULMEN_DEVICE void sum_scaled_parts(const GroupTile& tile) {
    const GemmParams& params = arguments_.params;
    const int row = tile.rows.begin + warp_ * 16 + cuda::lane_index() / 4;
    const auto start_of = [&](int column) {
      return panel_row(params, tile.column, column / kPanelRows, Shared::kPanels);
    };
#pragma unroll 1
    for (int k_tile = 0; k_tile < arguments_.k_tiles; ++k_tile) {
      const KTileScales left{params.a_scale, params.m, tile.group, k_tile};
      const KTileScales right{params.b_scale, params.n, tile.group, k_tile};
      ring_.wait_full();
      const float row_scales[] = {left.at(row), left.at(row + 8)};
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kPartColumns) {
        const float scales[] = {right.at(start_of(column)),
                                right.at(start_of(column + kPanelRows))};
        Part part;
        wgmma_fence(part);
        issue_part(part, ring_, column, Sum::kReplace);
        wgmma_commit();
        wgmma_wait<0>(part);
        if (column + kPartColumns == kTile.columns) ring_.release();
#pragma unroll
        for (int first = 0; first < kPartColumns; first += kPanelRows) {
          const int start = start_of(column + first);
          if (right.alike(start)) {
            promote_scaled<kPanelRows>(sums_, column, part, first, row_scales,
                                       [&](int) { return scales[first / kPanelRows]; });
          } else {
            promote_scaled<kPanelRows>(sums_, column, part, first, row_scales,
                                       [&](int j) { return right.at(start + j); });
          }
        }
        hold(sums_);
      }
    }
  }

  const LargeMArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.
  Ring ring_;
  Accumulator<kTile.columns, std::conditional_t<kPromoted, float, SumOf<T>>> sums_;
};

template <typename T, int kIndex, bool kPromoted, bool kGrouped>
__global__ void __launch_bounds__(block_threads(kGemmTiles[kIndex].groups), 1)
    large_m_gemm_kernel(const __grid_constant__ LargeMArguments arguments) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  auto& shared = dynamic_shared<LargeMShared<T, kTile>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.init_barriers(kGrouped, arguments.has_scale_bias);
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.a.map);
    prefetch_map(arguments.b.map);
    prefetch_map(arguments.out_map);
  }
  publish_barriers(false);
  cudaTriggerProgrammaticLaunchCompletion();

  if (warp < 4) {
    if constexpr (kTile.groups == 2) give_registers<producer_registers(2)>();
    if (warp == 0 && elect_one()) load_operands<kGrouped>(arguments, shared);
    if constexpr (kGrouped) {
      if (warp == 1) schedule_groups(arguments, shared);
    }
    if (warp >= 2 && arguments.has_scale_bias) load_scale_bias<kGrouped>(arguments, shared);
  } else {
    // Consumers touch global memory only after their first K tile, and so after the kernel before.
    if constexpr (kTile.groups == 2) take_registers<consumer_registers(2)>();
    LargeMConsumer<T, kTile, kPromoted, kGrouped>(arguments, shared, warp - 4).run();
  }
}

template <typename T, int kIndex, bool kPromoted, bool kGrouped = false>
void launch_large_m_as(const WeightGemmParams& params, const cuda::Launch& launch) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  using Shared = LargeMShared<T, kTile>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  const HeadTensor out{params.out.data,          params.out.batch_stride, params.out.row_stride, 0,
                       params.out.column_stride, params.out.dtype};
  const HeadShape shape{params.batch, params.m, 1, params.out_columns()};
  // TMA stores whole 16-byte chunks, even at the end of a row.
  const bool out_by_tma = cuda::is_plain_16_bit(out, shape);
  const auto is_set = [](const OperandScale& scale) { return scale.values || scale.value != 1.0F; };
  const OperandMap a(params, params.a, params.m, kPanelRows);
  const int span = kPromoted && sizeof(T) == 1 && !cuda::has_k_scales(params) ? kFp8Span : 1;
  const LargeMArguments arguments{
      .a = a,
      .b = {as_stored(params), params.b, params.n, kPanelRows},
      .out_map = out_by_tma ? make_tensor_map(out, shape, false, {16, kPanelRows}) : a.map,
      .params = params,
      .order = {params, kTile.rows(), kTile.columns},
      .k_tiles = round_up(k_tile_count(params), span),
      .splits = Divisor(kPromoted ? fixed_splits(params, launch.multiprocessors) : 1),
      .across = column_tiles(params, kTile.columns),
      .has_scale_bias = params.alpha != 1.0F || params.bias.data != nullptr ||
                        is_set(params.a_scale) || is_set(params.b_scale),
      .in_step = has_large_groups(params),
      .out_by_tma = out_by_tma,
      .out_in_pairs = lies_in_runs(params, params.out, 2),
      .c_in_pairs = lies_in_runs(params, params.c, 2)};
  // Blocks that would only wait in the last round still draw power, and with it clock speed.
  const int rounds = ceil_div(arguments.order.count(), launch.multiprocessors);
  const int blocks = kGrouped ? min(cuda::most_group_tiles(params, kTile.rows(), arguments.across),
                                    launch.multiprocessors)
                              : ceil_div(arguments.order.count(), rounds);
  launch_kernel<large_m_gemm_kernel<T, kIndex, kPromoted, kGrouped>>(
      arguments, {blocks, block_threads(kTile.groups), sizeof(Shared)}, launch, "gemm");
}

/// Chooses its tile as if each group ended halfway through one.
template <typename T>
void launch_grouped(const WeightGemmParams& params, const cuda::Launch& launch) {
  constexpr int kRows = kGemmTiles[0].rows();
  const std::int64_t groups = min(params.m, params.groups);
  GemmParams likely = params;
  likely.m = static_cast<int>(
      min<std::int64_t>(max(params.m + groups * kRows / 2, groups * kRows), kMaxExtent));
  best_tile(likely, launch.multiprocessors, 2) == 0
      ? launch_large_m_as<T, 0, false, true>(params, launch)
      : launch_large_m_as<T, 1, false, true>(params, launch);
}

template <typename T>
void launch_large_m(const WeightGemmParams& params, const cuda::Launch& launch) {
  constexpr bool kFp8 = std::is_same_v<T, __nv_fp8_e4m3>;
  if constexpr (std::is_integral_v<T>) {
    if (cuda::has_k_scales(params)) return launch_large_m_as<T, 1, true>(params, launch);
  }
  if constexpr (sizeof(T) == 2) {
    if (params.ends.data != nullptr) return launch_grouped<T>(params, launch);
    if (params.batch_invariant && fixed_splits(params, launch.multiprocessors) > 1) {
      return launch_large_m_as<T, 1, true>(params, launch);
    }
  }
  switch (best_tile(params, launch.multiprocessors)) {
    case 0:
      return launch_large_m_as<T, 0, kFp8>(params, launch);
    case 1:
      return launch_large_m_as<T, 1, kFp8>(params, launch);
    default:
      return launch_large_m_as<T, 2, kFp8>(params, launch);
  }
}

}  // namespace fulmen::kernels::sm90

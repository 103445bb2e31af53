// The large-M GEMM on Hopper: persistent and warp-specialised.
//
// Algorithm. A block stays on its multiprocessor and works through tiles of the result. A
// producer thread for each operand loads its K tiles by TMA. Each consumer warpgroup accumulates 64
// rows of the tile, and runs their epilogue while the next tile's operands come in. Two more warps
// fetch a tile's bias and scales during its mainloop. With groups, one thread loads both, and a
// warp finds the tiles. Without, the tiles of the last wave may be split along K (split_k.h), and
// blocks may pair up to multicast an operand.
//
// Shared memory (layout.cuh). A ring of stages, each a K tile deep; buffers of results for each
// warp; one tile's bias and scales.
//
// Barriers. The ring, the bias and scales, and the queue of tiles are Pipelines. With one more, the
// producer asks for the next tile of the groups.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/sm90/large_m/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/large_m/scheduler.cuh"

namespace fulmen::kernels::sm90 {

/// A producer thread's whole job. One for both operands can't keep up with the smaller tiles.
template <bool kGrouped, bool kLoadsA, bool kLoadsB, typename T, GemmTile kTile>
FULMEN_DEVICE void load_operands(const LargeMArguments& arguments, LargeMShared<T, kTile>& shared) {
  using Shared = LargeMShared<T, kTile>;
  constexpr int kK = kKTileBytes / sizeof(T);
  constexpr int kLookahead = 2;
  const auto b_at = [&](const LargeMWork& work, int panel, int k) {
    return KTilePlace(arguments.b, work.matrix,
                      panel_row(arguments.params, work.column, panel, Shared::kPanels), k);
  };
  const GemmPlan& plan = arguments.schedule.plan();
  const auto prefetch = [&](const LargeMWork& work) {
    const int count =
        kLoadsB && work.rows.begin == 0 ? min(plan.early_k_tiles, work.part.k_tiles.size()) : 0;
#pragma unroll 1
    for (int i = 0; i < count * Shared::kPanels; ++i) {
      prefetch_panel(arguments.b, b_at(work, i % Shared::kPanels,
                                       (work.part.k_tiles.begin + i / Shared::kPanels) * kK));
    }
  };
  Cursor ring(shared.pipeline);
  // The blocks of a pair take turns with the panels that they share.
  const auto load = [&](std::uint32_t target, const OperandMap& operand, KTilePlace place,
                        bool is_shared, int turn) {
    if (kGrouped || !is_shared)
      return load_panel(target, operand, place, ring.full(), Reuse::kNormal);
    if (turn % 2 == place_in_pair(plan))
      multicast_panel(target, operand, place, ring.full(), Reuse::kNormal);
  };

  for_each_tile<kGrouped, true>(arguments, shared, prefetch, [&](const LargeMWork& work) {
    const Range k_tiles = work.part.k_tiles;
#pragma unroll 1
    for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile, ring.advance()) {
      auto& stage = shared.stages[ring.stage()];
      ring.wait_empty();
      if (kGrouped) shared.tile_wanted.arrive(k_tile == max(k_tiles.end - kLookahead, 0));
      ring.full().arrive_expecting((kLoadsA * work.row_panels + kLoadsB * Shared::kPanels) *
                                   kPanelBytes);
      const int k = work.first_k + k_tile * kK;
#pragma unroll
      for (int panel = 0; kLoadsA && panel < kTile.groups; ++panel) {
        if (panel >= work.row_panels) break;
        // A panel past the group's end comes from past a's: zeros, which take the least power.
        const int row = work.rows.begin + panel * kPanelRows;
        const bool spare = kGrouped && row >= work.rows.end;
        load(stage.left[panel].address(), arguments.a,
             {arguments.a, work.matrix, spare ? arguments.params.m : row, k}, plan.pair_n > 1,
             k_tile + panel);
      }
#pragma unroll
      for (int panel = 0; kLoadsB && panel < Shared::kPanels; ++panel) {
        load(stage.right.address() + panel * kPanelBytes, arguments.b, b_at(work, panel, k),
             plan.pair_m > 1, k_tile + panel);
      }
    }
  });
  if (!kGrouped && plan.paired()) ring.drain();
}

FULMEN_DEVICE void do_nothing(const LargeMWork&) {}

/// The whole job of two warps.
template <bool kGrouped, typename T, GemmTile kTile>
FULMEN_DEVICE void load_scale_bias(const LargeMArguments& arguments,
                                   LargeMShared<T, kTile>& shared) {
  const GemmParams& params = arguments.params;
  const int thread = static_cast<int>(threadIdx.x) % kPanelRows;
  Cursor scale_bias(shared.scale_bias_pipeline);
  for_each_tile<kGrouped, false>(arguments, shared, do_nothing, [&](const LargeMWork& tile) {
    if (tile.part.role == SplitRole::kHelper) return;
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

/// With kPromoted, the tensor cores accumulate only short parts of K, which are added up in fp32.
template <typename T, GemmTile kTile, bool kPromoted, bool kGrouped>
class LargeMConsumer {
 public:
  using Shared = LargeMShared<T, kTile>;

  FULMEN_DEVICE LargeMConsumer(const LargeMArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp), ring_(shared.pipeline) {}

  FULMEN_DEVICE void run() {
    Cursor scale_bias(shared_.scale_bias_pipeline);
    int stored = 0;
    const auto read_scale = [&](const LargeMWork&) {
      if (sizeof(T) > 1 || !arguments_.has_one_scale) return;
      cuda::pdl_wait();
      if (cuda::lane_index() == 0) {
        shared_.row_scales[warp_] = cuda::row_scale(arguments_.params, 0, 0);
        shared_.column_scales[warp_] = arguments_.params.b_scale.at(0, 0, 0);
      }
      __syncwarp();
    };
    for_each_tile<kGrouped, false>(arguments_, shared_, read_scale, [&](const LargeMWork& tile) {
      Total sums;
      sum_tile(sums, tile);
      if (kSplitsK && tile.part.role != SplitRole::kWhole) {
        if (tile.rows.begin + 16 * warp_ < tile.rows.end) exchange_partial_sums(sums, tile.part);
        if (tile.part.role == SplitRole::kHelper) return;
      }
      LargeMEpilogue<T, kTile, kGrouped> epilogue(arguments_, shared_, warp_, tile);
      if (arguments_.has_scale_bias) scale_bias.wait_full();
      if constexpr (sizeof(T) == 2 || std::is_same_v<T, __nv_fp8_e4m3>) {
        epilogue.is_plain() ? epilogue.run_plain(sums) : epilogue.run(sums, stored);
      } else {
        epilogue.run(sums, stored);
      }
      if (arguments_.has_scale_bias) scale_bias.release();
    });
    wait_stores_read();
  }

 private:
  static constexpr bool kSplitsK = !kGrouped && !(kPromoted && sizeof(T) == 2);
  /// Registers hold the tile's accumulator and a promoted part of this many columns.
  static constexpr int kPartColumns = kTile.columns == 256 ? 128 : kTile.columns;
  using Total = Accumulator<kTile.columns, std::conditional_t<kPromoted, float, SumOf<T>>>;
  using Part = Accumulator<kPartColumns, SumOf<T>>;
  using Ring = Cursor<Shared::kStages>;

  FULMEN_DEVICE void release(Ring& ring) const {
    kGrouped ? ring.release() : release_stage(ring, arguments_.schedule.plan().paired());
  }

  FULMEN_DEVICE void sum_tile(Total& sums, const LargeMWork& tile) {
    if (kGrouped && tile.row_panels <= warp_ / 4) return pass_over(tile.part.k_tiles.size());
    if constexpr (!kPromoted) {
      sum_k_tiles(sums, tile.part.k_tiles.size());
    } else if constexpr (sizeof(T) == 2) {
      sum_serial_splits(sums, tile.part.k_tiles.size());
    } else {
      sums.clear();
      if (std::is_integral_v<T> || arguments_.params.has_k_scales()) {
        sum_scaled_parts(sums, tile);
      } else {
        sum_parts(sums, tile.part.k_tiles.size());
      }
    }
  }

  FULMEN_DEVICE void exchange_partial_sums(Total& sums, const TilePart& part) {
    const GemmPlan& plan = arguments_.schedule.plan();
    const int warps = Shared::kWarps << plan.paired();
    int index = part.slot * warps + place_in_pair(plan) * Shared::kWarps + warp_;
    if (part.role == SplitRole::kHelper) return arguments_.partial_sums.publish(index, sums);
#pragma unroll 1
    for (int split = 1; split < plan.splits; ++split, index += plan.split_tiles() * warps) {
      arguments_.partial_sums.add_to(index, sums);
    }
  }

  /// Leaves the tensor cores to the other warpgroup, when that one has all of the tile's rows.
  FULMEN_DEVICE void pass_over(int k_tiles) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      ring_.wait_full();
      release(ring_);
    }
  }

  /// Gives the bits that the small-M kernel's cluster does.
  FULMEN_DEVICE void sum_serial_splits(Total& sums, int k_tiles) {
    sums.clear();
#pragma unroll 1
    for (int split = 0; split < arguments_.serial_splits; ++split) {
      Part part;
      sum_k_tiles(part, split_k_tiles(k_tiles, split, arguments_.serial_splits).size());
      promote(sums, 0, part);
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

  /// A K tile's wgmmas are issued before those of the one before are waited for.
  template <bool kTransposedA, bool kTransposedB, typename Sums>
  FULMEN_DEVICE void sum_directly(Sums& sums, int k_tiles) {
    using Right = std::conditional_t<kTransposedB, SharedTile<T, kPanelRows, kTile.columns>,
                                     KTiles<T, kTile.columns>>;
    define_before_loop(sums);
    Ring running = ring_;
    int k_tile = 0;
#pragma unroll 1
    do {
      const auto& stage = shared_.stages[ring_.stage()];
      ring_.wait_full();
      wgmma_fence(sums);
      multiply(sums, Factor<KTiles<T, kPanelRows>, kTransposedA>(stage.left[warp_ / 4], 0, 0),
               Factor<Right, kTransposedB>(reinterpret_cast<const Right&>(stage.right), 0, 0),
               k_tile == 0 ? Sum::kReplace : Sum::kAdd);
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) release(running);
      ring_.advance();
    } while (++k_tile < k_tiles);
    wgmma_wait<0>(sums);
    release(running);
  }

  FULMEN_DEVICE void issue_part(Part& part, const Ring& ring, int column, Sum sum) {
    const auto& stage = shared_.stages[ring.stage()];
    multiply(part, rows_of(stage.left[warp_ / 4]), rows_of(stage.right, column), sum);
  }

  FULMEN_DEVICE void sum_parts(Total& sums, int k_tiles) {
    static_assert(kFp8Span == 2);
#pragma unroll 1
    for (; k_tiles >= 2; k_tiles -= 2) sum_span<2>(sums);
    if (k_tiles == 1) sum_span<1>(sums);
  }

  /// Multiplies one K tile or two, and promotes. Meanwhile the other warpgroup has the tensor
  /// cores.
  template <int kKTiles>
  FULMEN_DEVICE void sum_span(Total& sums) {
    const Ring second = ring_.next();
#pragma unroll
    for (int column = 0; column < kTile.columns; column += kPartColumns) {
      const bool last = column + kPartColumns == kTile.columns;
      Part part;
      if (column == 0) ring_.wait_full();
      wgmma_fence(part);
      issue_part(part, ring_, column, Sum::kReplace);
      wgmma_commit();
      if constexpr (kKTiles == 2) {
        if (column == 0) second.wait_full();
        wgmma_fence();
        issue_part(part, second, column, Sum::kAdd);
        wgmma_commit();
        if (last) {
          wgmma_wait<1>();
          release(ring_);
        }
      }
      wgmma_wait<0>(part);
      if (last) release(ring_);
      promote(sums, column, part);
      hold(sums);
    }
  }

  FULMEN_DEVICE void sum_scaled_parts(Total& sums, const LargeMWork& tile) {
    const GemmParams& params = arguments_.params;
    const int row = tile.rows.begin + warp_ * 16 + cuda::lane_index() / 4;
    const auto start_of = [&](int column) {
      return panel_row(params, tile.column, column / kPanelRows, Shared::kPanels);
    };
#pragma unroll 1
    for (int k_tile = tile.part.k_tiles.begin; k_tile < tile.part.k_tiles.end; ++k_tile) {
      const KTileScales left{params.a_scale, params.m, tile.group, k_tile};
      const KTileScales right{params.b_scale, params.n, tile.group, k_tile};
      ring_.wait_full();
      const float row_scales[] = {left.at(row), left.at(row + 8)};
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kPartColumns) {
        float scales[kPartColumns / kPanelRows];
#pragma unroll
        for (int first = 0; first < kPartColumns; first += kPanelRows) {
          scales[first / kPanelRows] = right.at(start_of(column + first));
        }
        Part part;
        wgmma_fence(part);
        issue_part(part, ring_, column, Sum::kReplace);
        wgmma_commit();
        wgmma_wait<0>(part);
        if (column + kPartColumns == kTile.columns) release(ring_);
#pragma unroll
        for (int first = 0; first < kPartColumns; first += kPanelRows) {
          const int start = start_of(column + first);
          if (right.alike(start)) {
            promote_scaled<kPanelRows>(sums, column, part, first, row_scales,
                                       [&](int) { return scales[first / kPanelRows]; });
          } else {
            promote_scaled<kPanelRows>(sums, column, part, first, row_scales,
                                       [&](int j) { return right.at(start + j); });
          }
        }
        hold(sums);
      }
    }
  }

  const LargeMArguments& arguments_;
  Shared& shared_;
  int warp_;  ///< Among the consumers.
  Ring ring_;
};

template <typename T, int kIndex, bool kPromoted, bool kGrouped>
__global__ void __launch_bounds__(block_threads(kGemmTiles[kIndex].groups), 1)
    large_m_gemm_kernel(const __grid_constant__ LargeMArguments arguments) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  auto& shared = dynamic_shared<LargeMShared<T, kTile>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.template init_barriers<kGrouped>(arguments);
  if (warp == 1 && elect_one()) {
    prefetch_map(arguments.a.map);
    prefetch_map(arguments.b.map);
    prefetch_map(arguments.out_map);
  }
  publish_barriers(!kGrouped && arguments.schedule.plan().paired());
  cuda::pdl_trigger();

  if (warp < 4) {
    if constexpr (kTile.groups == 2) give_registers<producer_registers(2)>();
    if (warp == 0 && elect_one()) load_operands<kGrouped, kGrouped, true>(arguments, shared);
    if constexpr (kGrouped) {
      if (warp == 1) schedule_groups(arguments, shared);
    } else {
      if (warp == 1 && elect_one()) load_operands<false, true, false>(arguments, shared);
    }
    if (warp >= 2 && arguments.has_scale_bias) load_scale_bias<kGrouped>(arguments, shared);
  } else {
    if constexpr (kTile.groups == 2) take_registers<consumer_registers(2)>();
    LargeMConsumer<T, kTile, kPromoted, kGrouped>(arguments, shared, warp - 4).run();
  }
}

template <typename T, int kIndex, bool kPromoted, bool kGrouped = false>
void launch_large_m_as(const GemmParams& params, const GemmPlan& plan, void* workspace,
                       const cuda::Launch& launch) {
  constexpr GemmTile kTile = kGemmTiles[kIndex];
  using Shared = LargeMShared<T, kTile>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  // From here on the tensor cores set a group's pace, and not the reading of its weights.
  constexpr int kLargeGroup = 512;
  const bool out_by_tma = stores_by_tma(params);
  const OperandMap a(params, params.a, params.m, kPanelRows);
  const bool scales = has_scale_bias(params);
  const auto is_uniform = [](const OperandScale& scale) {
    return (scale.batch_stride | scale.row_stride | scale.k_stride) == 0;
  };
  const bool one_scale = sizeof(T) == 1 && !kGrouped && params.bias.data == nullptr &&
                         is_uniform(params.a_scale) && is_uniform(params.b_scale);
  const LargeMArguments arguments{
      .a = a,
      .b = {as_stored(params), params.b, params.n, kPanelRows},
      .out_map = out_by_tma ? result_map(params) : a.map,
      .params = params,
      .order = {params, plan.tile_m * plan.pair_m, plan.tile_n * plan.pair_n},
      .schedule = SplitKSchedule(plan),
      .partial_sums = {static_cast<uint4*>(workspace),
                       static_cast<std::uint64_t*>(workspace) + SplitKSchedule::sum_bytes(plan) / 8,
                       ready_flag()},
      .serial_splits = Divisor(plan.serial_splits),
      .counter = static_cast<int*>(workspace),
      .across = column_tiles(params, kTile.columns),
      .has_scale_bias = scales && !one_scale,
      .has_one_scale = scales && one_scale,
      .in_step = params.m / params.groups >= kLargeGroup,
      // The short path multiplies the two scales first, which rounds in another way.
      .is_plain = has_plain_result(params) && !(one_scale && params.batch_invariant),
      .out_by_tma = out_by_tma,
      .out_in_pairs = lies_in_runs(params, params.out, 2),
      .c_in_pairs = lies_in_runs(params, params.c, 2)};
  launch_kernel<large_m_gemm_kernel<T, kIndex, kPromoted, kGrouped>>(
      arguments,
      {plan.blocks << plan.paired(), block_threads(kTile.groups), sizeof(Shared),
       1 << plan.paired()},
      launch, "gemm");
}

/// Finds the plan's tile among those from kIndex down.
template <typename T, int kIndex, bool kPromoted, bool kGrouped = false>
void launch_large_m_tile(const GemmParams& params, const GemmPlan& plan, void* workspace,
                         const cuda::Launch& launch) {
  if constexpr (kIndex > 0) {
    constexpr GemmTile kTile = kGemmTiles[kIndex];
    if (plan.tile_m != kTile.rows() || plan.tile_n != kTile.columns) {
      return launch_large_m_tile<T, kIndex - 1, kPromoted, kGrouped>(params, plan, workspace,
                                                                     launch);
    }
  }
  launch_large_m_as<T, kIndex, kPromoted, kGrouped>(params, plan, workspace, launch);
}

template <typename T>
void launch_large_m(const GemmParams& params, const GemmPlan& plan, void* workspace,
                    const cuda::Launch& launch) {
  constexpr bool kFp8 = std::is_same_v<T, __nv_fp8_e4m3>;
  if constexpr (sizeof(T) == 2 || kFp8) {
    if (params.is_grouped()) {
      return launch_large_m_tile<T, kGroupedTiles - 1, kFp8, true>(params, plan, workspace, launch);
    }
  }
  if constexpr (sizeof(T) == 2 || std::is_integral_v<T>) {
    if (plan.serial_splits > 1 || params.has_k_scales()) {
      return launch_large_m_as<T, kPromotingTile, true>(params, plan, workspace, launch);
    }
  }
  launch_large_m_tile<T, std::size(kGemmTiles) - 1, kFp8>(params, plan, workspace, launch);
}

}  // namespace fulmen::kernels::sm90

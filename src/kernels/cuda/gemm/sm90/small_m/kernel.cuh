// The small-M GEMM on Hopper: up to a few hundred rows of a, or quantised weights under 16-bit
// rows.
//
// Algorithm. The operands are swapped: b's rows fill wgmma's 64, and a's take its other side, which
// may be any multiple of 16. So a tile's height is chosen at launch to fit M and to fill a wave. A
// block streams 128 rows of b, 64 for each consumer warpgroup, and dequantises such weights in
// registers. With split-K the blocks of a cluster each take a part of K. They leave their
// accumulators in shared memory, and each adds up a share of the rows, in the order of their ranks.
// Blocks may pair up to multicast an operand. A block prefetches its first K tiles to L2 while the
// kernel before it still runs (PDL). Quantised weights may come in groups, whose tiles are never
// split.
//
// Shared memory. A ring of stages, each a K tile deep, or half of one with 4 bits, which in the end
// holds the accumulators. Where it takes less than half a multiprocessor's, the next kernel's
// blocks can wait beside it.
//
// Barriers. The ring is a Pipeline. Two barriers of the cluster enclose the reading of the
// accumulators.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/gemm/row_epilogue.cuh"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/sm90/small_m/four_bit_mainloop.cuh"

namespace fulmen::kernels::sm90 {

/// The producer: one thread's whole job.
template <typename Shared>
FULMEN_DEVICE void load_operands(const SmallMArguments& arguments, Shared& shared,
                                 const SmallMWork& work) {
  const GemmParams& params = arguments.params;
  const auto weights_at = [&](int panel, int k_tile) {
    return KTilePlace(arguments.b, work.tile.group, panel_row(params, work.tile.column, panel, 2),
                      k_tile * Shared::kElements);
  };
  prefetch_map(arguments.a.map);
  const Range k_tiles{work.k_tiles.begin * Shared::kParts, work.k_tiles.end * Shared::kParts};
  const int early = arguments.plan.early_k_tiles * Shared::kParts;
  for (int k_tile = k_tiles.begin; k_tile < min(k_tiles.begin + early, k_tiles.end); ++k_tile) {
    prefetch_panel(arguments.b, weights_at(0, k_tile));
    prefetch_panel(arguments.b, weights_at(1, k_tile));
  }
  cuda::pdl_wait();

  const GemmPlan& plan = arguments.plan;
  const int tokens = plan.tile_m;
  const int place = place_in_pair(plan);
  const Reuse reuse = params.m <= tokens * plan.pair_m ? Reuse::kNone : Reuse::kNormal;
  Cursor ring(shared.pipeline);
#pragma unroll 1
  for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile, ring.advance()) {
    auto& stage = shared.stages[ring.stage()];
    ring.wait_empty();
    // Any sooner, and what the next kernel asks L2 for would be gone again before it starts.
    if (k_tile + 1 == k_tiles.end) cuda::pdl_trigger();
    ring.full().arrive_expecting(sizeof stage.weights +
                                 tokens * stage.tokens.kPanels * kKTileBytes);
    if (!Shared::kDequantizes && plan.pair_m > 1) {
      multicast_panel(stage.weights[place].address(), arguments.b, weights_at(place, k_tile),
                      ring.full(), reuse);
    } else {
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        load_panel(stage.weights[panel].address(), arguments.b, weights_at(panel, k_tile),
                   ring.full(), reuse);
      }
    }
    const auto tokens_at = [&](int row, int k) {
      return KTilePlace(arguments.a, work.tile.group, work.tile.rows.begin + row,
                        k_tile * Shared::kK + k);
    };
    if (!Shared::kDequantizes && plan.pair_n > 1) {
      const int row = place * tokens / 2;
      multicast_panel(stage.tokens.address() + row * kKTileBytes, arguments.a, tokens_at(row, 0),
                      ring.full(), Reuse::kNormal);
    } else {
#pragma unroll
      for (int panel = 0; panel < stage.tokens.kPanels; ++panel) {
        load_panel(stage.tokens.address() + panel * stage.tokens.kPanelBytes, arguments.a,
                   tokens_at(0, panel * stage.tokens.kPanelColumns), ring.full(), Reuse::kNormal);
      }
    }
  }
  if (!Shared::kDequantizes && plan.paired()) ring.drain();
}

/// A lane's upper row of b.
FULMEN_DEVICE int weight_row(const GemmParams& params, const SmallMWork& work, int warp) {
  return panel_row(params, work.tile.column, warp / 4, 2) + warp % 4 * 16 + cuda::lane_index() / 4;
}

/// For a tile of kTokens rows of a.
template <typename T, int kCapacity, Stored kStored, int kTokens>
class SmallMMainloop {
 public:
  using Shared = SmallMShared<T, kCapacity, kStored>;

  FULMEN_DEVICE SmallMMainloop(const SmallMArguments& arguments, Shared& shared,
                               const SmallMWork& work, int warp)
      : arguments_(arguments), shared_(shared), work_(work), warp_(warp), ring_(shared.pipeline) {}

  /// Leaves the block's accumulators in shared memory.
  FULMEN_DEVICE void run() {
    if constexpr (has_four_bits(kStored)) {
      FourBitMainloop<T, Scales, Shared>(arguments_.params, shared_, work_, warp_,
                                         weight_row(arguments_.params, work_, warp_))
          .run(sums_);
    } else if constexpr (kStored == Stored::kInt8Groups) {
      sum_int8_groups();
    } else if constexpr (Shared::kDequantizes || std::is_same_v<T, __nv_fp8_e4m3>) {
      constexpr bool kMayScale = kTokens == kCapacity && kCapacity <= kScaledCapacity;
      (kMayScale && arguments_.params.has_k_scales()) ? sum_scaled_parts() : sum_parts();
    } else if (sizeof(T) == 2 && arguments_.b.transposed) {
      sum_directly<sizeof(T) == 2>();
    } else {
      sum_directly<false>();
    }
    named_sync(1, 2 * kWarpgroup);
#pragma unroll
    for (int i = 0; i < sums_.kSize; ++i) {
      const int lane = cuda::lane_index();
      const int row = warp_ * 16 + cuda::fragment_row(lane, cuda::fragment_half(i));
      shared_.sums[cuda::fragment_column(lane, i)][row] = sums_[i];
    }
  }

 private:
  using Sums = Accumulator<kTokens, SumOf<T>>;
  using Scales = BlockScales<T, kStored>;

  /// Memory sets the pace, so a stage goes back as early as it can.
  template <bool kTransposed>
  FULMEN_DEVICE void multiply_k_tile(Sums& sums, Sum sum) {
    const auto& stage = shared_.stages[ring_.stage()];
    const auto& weights = stage.weights[warp_ / 4];
    ring_.wait_full();
    if constexpr (Shared::kDequantizes) {
      Operand<T, kKTileBytes> operand;
      if (arguments_.params.b.dtype == DType::kInt8) {
        dequantize(weights, operand,
                   [](std::uint32_t bytes) { return cuda::dequantize_int8<T>(bytes); });
      } else {
        dequantize(weights, operand,
                   [](std::uint32_t bytes) { return cuda::dequantize_fp8<T>(bytes); });
      }
      wgmma_fence(sums, operand);
      multiply(sums, operand, rows_of(stage.tokens), sum);
      wgmma_commit();
      wgmma_wait<0>(sums, operand);
    } else {
      wgmma_fence(sums);
      multiply(sums, Factor<KTiles<T, kPanelRows>, kTransposed>(weights, 0, 0),
               rows_of(stage.tokens), sum);
      wgmma_commit();
      wgmma_wait<0>(sums);
    }
    release_stage(ring_, !Shared::kDequantizes && arguments_.plan.paired());
  }

  /// Of every 16 elements of a row, a lane needs two that are neighbours and the two 8 further on.
  template <typename Convert>
  FULMEN_DEVICE void dequantize(const KTiles<T, kPanelRows>& weights,
                                Operand<T, kKTileBytes>& operand, const Convert& convert) const {
    const int lane = cuda::lane_index();
    const int start = weights.offset(warp_ % 4 * 16 + lane / 4, lane & 2);
#pragma unroll
    for (int step = 0; step < kKTileBytes / 16; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* words = reinterpret_cast<const std::uint32_t*>(
            &weights.bytes[(start ^ 16 * step) + half * 8 * kKTileBytes]);
        const uint2 pairs =
            convert(__byte_perm(words[0], words[2], lane % 2 == 0 ? 0x5410 : 0x7632));
        operand.pairs[4 * step + half] = pairs.x;
        operand.pairs[4 * step + 2 + half] = pairs.y;
      }
    }
  }

  template <bool kTransposed>
  FULMEN_DEVICE void sum_directly() {
    define_before_loop(sums_);
#pragma unroll 1
    for (int k_tile = work_.k_tiles.begin; k_tile < work_.k_tiles.end; ++k_tile) {
      multiply_k_tile<kTransposed>(sums_,
                                   k_tile == work_.k_tiles.begin ? Sum::kReplace : Sum::kAdd);
    }
  }

  FULMEN_DEVICE void sum_int8_groups() {
    Scales groups(arguments_.params, work_, weight_row(arguments_.params, work_, warp_));
    groups.fetch();
    sums_.clear();
#pragma unroll 1
    for (int left = work_.k_tiles.size(); left > 0; --left) {
      const auto& stage = shared_.stages[ring_.stage()];
      groups.next_k_tile();
      ring_.wait_full();
      Operand<T, kKTileBytes> operand;
      dequantize(stage.weights[warp_ / 4], operand,
                 [](std::uint32_t bytes) { return cuda::dequantize_int8<T>(bytes); });
      groups.apply_to(operand);
      wgmma_fence(sums_, operand);
      multiply(sums_, operand, rows_of(stage.tokens), Sum::kAdd);
      wgmma_commit();
      wgmma_wait<0>(sums_, operand);
      ring_.release();
    }
  }

  /// Promotes to fp32 at the same places as the large-M kernel.
  FULMEN_DEVICE void sum_parts() {
    sums_.clear();
#pragma unroll 1
    for (int left = work_.k_tiles.size(); left > 0; left -= kFp8Span) {
      Sums part;
      define_before_loop(part);
      int place = 0;
#pragma unroll 1
      do {
        multiply_k_tile<false>(part, place == 0 ? Sum::kReplace : Sum::kAdd);
      } while (++place < min(left, int{kFp8Span}));
      promote(sums_, 0, part);
    }
  }

  FULMEN_DEVICE void sum_scaled_parts() {
    const GemmParams& params = arguments_.params;
    const int row = weight_row(params, work_, warp_);
    sums_.clear();
#pragma unroll 1
    for (int k_tile = work_.k_tiles.begin; k_tile < work_.k_tiles.end; ++k_tile) {
      Sums part;
      multiply_k_tile<false>(part, Sum::kReplace);
      const KTileScales left{params.b_scale, params.n, work_.tile.group, k_tile};
      const KTileScales right{params.a_scale, params.m, work_.tile.group, k_tile};
      promote_scaled<kTokens>(sums_, 0, part, 0, {left.at(row), left.at(row + 8)}, [&](int j) {
        return Shared::kDequantizes ? 1.0F : right.at(work_.tile.rows.begin + j);
      });
    }
  }

  const SmallMArguments& arguments_;
  Shared& shared_;
  const SmallMWork& work_;
  int warp_;
  Cursor<Shared::kStages> ring_;
  Sums sums_;
};

/// Each height of a tile has a mainloop of its own, and they share the rest of the kernel.
template <typename T, int kCapacity, Stored kStored, int kTokens = kCapacity>
FULMEN_DEVICE void run_mainloop(const SmallMArguments& arguments,
                                SmallMShared<T, kCapacity, kStored>& shared, const SmallMWork& work,
                                int warp) {
  constexpr int kFewer = kTokens - 16;
  constexpr bool kAnyHeight =
      has_four_bits(kStored) ||
      (kStored == Stored::kSame && (sizeof(T) == 2 || std::is_same_v<T, __nv_fp8_e4m3>));
  if constexpr (kAnyHeight && small_m_capacity(kFewer) == kCapacity && kFewer > 0) {
    if ((has_four_bits(kStored) ? work.tile.rows.size() : arguments.plan.tile_m) <= kFewer)
      return run_mainloop<T, kCapacity, kStored, kFewer>(arguments, shared, work, warp);
  }
  SmallMMainloop<T, kCapacity, kStored, kTokens>(arguments, shared, work, warp).run();
}

/// Adds up the cluster's accumulators for the rows that this block finishes, and calls
/// finish(token, sums) for each. A lane has four columns. The code runs once, so short loops are
/// faster than unrolled ones with more loads in flight.
template <typename Shared, typename Finish>
FULMEN_DEVICE void reduce_splits(const GemmPlan& plan, Shared& shared, const SmallMWork& work,
                                 int warp, const Finish& finish) {
  using Value = typename Shared::Value;
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int token = warp * plan.splits + work.split; token < work.tile.rows.size();
       token += 8 * plan.splits) {
    const Value* own = &shared.sums[token][4 * cuda::lane_index()];
    Value total[4] = {};
#pragma unroll 1
    for (int first = 0; first < plan.splits; first += kBatch) {
      Value parts[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int rank = ((first + i) << plan.paired()) + place_in_pair(plan);
        const uint4 part = load_from_block(own, rank, first + i < plan.splits);
        memcpy(parts[i], &part, sizeof part);
      }
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) total[i % 4] += parts[i / 4][i % 4];
    }
    uint4 sums;
    memcpy(&sums, total, sizeof sums);
    finish(token, sums);
  }
}

template <typename T, int kCapacity, Stored kStored>
FULMEN_DEVICE void consume(const SmallMArguments& arguments,
                           SmallMShared<T, kCapacity, kStored>& shared, const SmallMWork& work,
                           int warp) {
  const GemmParams& params = arguments.params;
  const cuda::GroupTile& tile = work.tile;
  const int thread = static_cast<int>(threadIdx.x);
  if constexpr (kStored >= Stored::kFp4)
    BlockScales<T, kStored>(params, work, weight_row(params, work, warp)).prefetch();
  cuda::pdl_wait();

  // Nothing hides the epilogue, so it reads its scales and bias before the mainloop if it can.
  const int log2_row_threads = params.is_gated() ? 4 : 5;
  const int row_threads = 1 << log2_row_threads;
  const int member = thread & (row_threads - 1);
  constexpr bool kLacksRegisters = has_four_bits(kStored) && kCapacity == 64;
  if (kLacksRegisters) run_mainloop(arguments, shared, work, warp);
  const cuda::RowEpilogue epilogue(params, arguments.epilogue, tile.group,
                                   4 * (tile.column * row_threads + member));
  // A warp has at most 32 rows.
  const int own_row =
      tile.rows.begin + (cuda::lane_index() * 8 + warp) * arguments.splits + work.split;
  const float row_scale = cuda::row_scale(params, tile.group, min(own_row, params.m - 1));
  if (!kLacksRegisters) run_mainloop(arguments, shared, work, warp);

  const bool plain = arguments.epilogue.plain;
  const auto sums_at = [&](int token, int four) -> uint4& {
    return reinterpret_cast<uint4*>(shared.sums[token])[four];
  };
  int finished = 0;
  const auto finish_plain = [&](int token, uint4 sums) {
    epilogue.run_plain(tile.rows.begin + token,
                       __shfl_sync(cuda::kWholeWarp, row_scale, finished++), sums);
  };
  if (arguments.splits > 1) {
    sync_cluster();
    reduce_splits(arguments.plan, shared, work, warp, [&](int token, uint4 sums) {
      if (plain) return finish_plain(token, sums);
      sums_at(token, cuda::lane_index()) = sums;
    });
  }
  // Without a gate, a warp goes on with the rows that it has reduced.
  if (arguments.splits == 1 || params.is_gated()) named_sync(1, 2 * kWarpgroup);

  constexpr int kRows = kCapacity > 16 ? 4 : 1;
  const int tokens = tile.rows.size();
  if (plain && arguments.splits == 1) {
#pragma unroll kRows
    for (int token = warp; token < tokens; token += 8) finish_plain(token, sums_at(token, member));
  } else if (!plain && epilogue.has_columns()) {
    const int step = (2 * kWarpgroup >> log2_row_threads) * arguments.splits;
#pragma unroll 1
    for (int token = (thread >> log2_row_threads) * arguments.splits + work.split; token < tokens;
         token += kRows * step) {
      epilogue.run<kRows>(tile.rows.begin + token, step, tile.rows.end, [&](int i, int half) {
        return sums_at(token + i * step < tokens ? token + i * step : token,
                       half * row_threads + member);
      });
    }
  }
  if (arguments.splits > 1) meet_cluster();
}

template <typename T, int kCapacity, Stored kStored>
__global__ void __launch_bounds__(SmallMShared<T, kCapacity, kStored>::kThreads,
                                  SmallMShared<T, kCapacity, kStored>::kNeighbours)
    small_m_gemm_kernel(const __grid_constant__ SmallMArguments arguments) {
  using Shared = SmallMShared<T, kCapacity, kStored>;
  auto& shared = dynamic_shared<Shared>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.pipeline.init(1, stage_releases(arguments.plan, 8));
  publish_barriers(arguments.plan.paired());

  const SmallMWork work = SmallMWork::of<Shared>(arguments);
  if (const GemmParams& params = arguments.params; Shared::kDequantizes && params.is_grouped()) {
    if (work.tile.group == params.groups && warp == 0) {
      cuda::clear_tile(params, work.tile, kSmallMWeights >> params.is_gated());
    }
    if (work.tile.group == params.groups || work.tile.rows.empty()) return;
  }
  if (warp < 8) {
    if constexpr (Shared::kTradesRegisters) take_registers<consumer_registers(2)>();
    consume(arguments, shared, work, warp);
  } else {
    if constexpr (Shared::kTradesRegisters) give_registers<producer_registers(2)>();
    if (warp == 8 && elect_one()) load_operands(arguments, shared, work);
    if (arguments.splits > 1) {
      meet_cluster();
      meet_cluster();
    }
  }
}

/// Finds the capacity for the plan's tile among those from kCapacity down.
template <typename T, Stored kStored, int kCapacity>
void launch_small_m_as(const GemmParams& params, const GemmPlan& plan, const cuda::Launch& launch) {
  if constexpr (kCapacity > 16) {
    if (small_m_capacity(plan.tile_m) < kCapacity) {
      return launch_small_m_as<T, kStored, small_m_capacity(kCapacity - 64)>(params, plan, launch);
    }
  }
  using Shared = SmallMShared<T, kCapacity, kStored>;
  static_assert(Shared::kNeighbours * (sizeof(Shared) + 1024) <= kSharedMemoryLimit + 1024);
  const SmallMArguments arguments{
      .a = {params, params.a, params.m, plan.tile_m / plan.pair_n},
      .b = {as_stored(params), params.b, params.n, kPanelRows, Shared::kWeightBytes},
      .params = params,
      .order = {params, plan.tile_m * plan.pair_m, kSmallMWeights * plan.pair_n},
      .plan = plan,
      .splits = Divisor(plan.splits),
      .across = column_tiles(params, kSmallMWeights),
      .epilogue = cuda::RowEpilogueOptions(params)};
  const int bytes = max<int>(sizeof(Shared), plan.exclusive ? kSharedMemoryLimit / 2 + 4096 : 0);
  launch_kernel<small_m_gemm_kernel<T, kCapacity, kStored>>(
      arguments,
      {plan.blocks << plan.paired(), Shared::kThreads, bytes, plan.splits << plan.paired()}, launch,
      "gemm");
}

template <typename T>
void launch_small_m_integers(const GemmParams& params, const GemmPlan& plan,
                             const cuda::Launch& launch) {
  if (params.is_packed())
    return launch_small_m_as<T, Stored::kInt4, kLargestCapacity>(params, plan, launch);
  launch_small_m_as<T, Stored::kInt8Groups, kScaledCapacity>(params, plan, launch);
}

template <typename T>
void launch_small_m(const GemmParams& params, const GemmPlan& plan, const cuda::Launch& launch) {
  if constexpr (sizeof(T) == 2) {
    if (params.format.element == WeightElement::kE2m1)
      return launch_small_m_as<T, Stored::kFp4, kLargestCapacity>(params, plan, launch);
    if (params.b.dtype != params.a.dtype)
      return launch_small_m_as<T, Stored::kBytes, kScaledCapacity>(params, plan, launch);
  }
  constexpr DType kType = sizeof(T) == 2                     ? DType::kFloat16
                          : std::is_same_v<T, __nv_fp8_e4m3> ? DType::kFloat8E4M3
                                                             : DType::kInt8;
  launch_small_m_as<T, Stored::kSame, small_m_limit(kType)>(params, plan, launch);
}

}  // namespace fulmen::kernels::sm90

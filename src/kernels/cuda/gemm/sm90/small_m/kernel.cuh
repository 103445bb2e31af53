// GEMMs that are bound by reading b: a few rows of a, or quantised weights under 16-bit rows.
//
// Algorithm. The operands change places, so that b's rows fill wgmma's 64 and a's may be as few as
// 16. A block streams 128 rows of b, 64 for each consumer warpgroup, and dequantises such weights
// in registers. When that makes too few blocks, the blocks of a cluster each take a part of the
// sum. They leave their sums in shared memory, and each adds up a share of all of them, in the
// order of their ranks. A block asks L2 for its first K tiles while the kernel before it still
// runs. Quantised weights may come in groups, whose tiles are never split.
//
// Shared memory. A ring of stages, each a K tile of b deep, which in the end holds the sums. Where
// it takes less than half a multiprocessor's, the next kernel's blocks can wait beside it.
//
// Barriers. The ring is a Pipeline. Two barriers of the cluster enclose the reading of the sums.
#pragma once

#include "kernels/cuda/device/sm90/launch.cuh"
#include "kernels/cuda/gemm/sm90/launchers.h"
#include "kernels/cuda/gemm/sm90/small_m/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/small_m/fp4_operand.cuh"

namespace fulmen::kernels::sm90 {

/// One thread's whole job.
template <typename Shared>
FULMEN_DEVICE void load_operands(const SmallMArguments& arguments, Shared& shared,
                                 const SmallMWork& work) {
  const GemmParams& params = arguments.params;
  const auto weights_at = [&](int panel, int k_tile) {
    return KTilePlace(arguments.b, work.tile.group, panel_row(params, work.tile.column, panel, 2),
                      k_tile * Shared::kElements);
  };
  prefetch_map(arguments.a.map);
  for (int k_tile = work.k_tiles.begin;
       k_tile < min(work.k_tiles.begin + arguments.early_k_tiles, work.k_tiles.end); ++k_tile) {
    prefetch_panel(arguments.b, weights_at(0, k_tile));
    prefetch_panel(arguments.b, weights_at(1, k_tile));
  }
  cudaGridDependencySynchronize();

  const Reuse reuse = params.m <= Shared::kTokens ? Reuse::kNone : Reuse::kNormal;
  Cursor ring(shared.pipeline);
#pragma unroll 1
  for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile, ring.advance()) {
    auto& stage = shared.stages[ring.stage()];
    ring.wait_empty();
    // Any sooner, and what the next kernel asks L2 for would be gone again before it starts.
    if (k_tile + 1 == work.k_tiles.end) cudaTriggerProgrammaticLaunchCompletion();
    ring.full().arrive_expecting(sizeof stage);
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      load_panel(stage.weights[panel].address(), arguments.b, weights_at(panel, k_tile),
                 ring.full(), reuse);
    }
#pragma unroll
    for (int panel = 0; panel < stage.tokens.kPanels; ++panel) {
      load_panel(stage.tokens.address() + panel * stage.tokens.kPanelBytes, arguments.a,
                 {arguments.a, work.tile.group, work.tile.rows.begin,
                  k_tile * Shared::kK + panel * stage.tokens.kPanelColumns},
                 ring.full(), Reuse::kNormal);
    }
  }
}

template <typename T, int kTokens, Stored kStored>
class SmallMMainloop {
 public:
  using Shared = SmallMShared<T, kTokens, kStored>;

  FULMEN_DEVICE SmallMMainloop(const SmallMArguments& arguments, Shared& shared,
                               const SmallMWork& work, int warp)
      : arguments_(arguments), shared_(shared), work_(work), warp_(warp), ring_(shared.pipeline) {}

  /// For while the kernel before runs.
  FULMEN_DEVICE void prefetch() const {
    if constexpr (kStored == Stored::kFp4)
      Fp4Operand<T>(arguments_.params, work_, own_row()).prefetch();
  }

  /// Leaves the block's sums in shared memory.
  FULMEN_DEVICE void run() {
    if constexpr (kStored == Stored::kFp4) {
      if constexpr (kTokens > 16) {
        sum_fp4<0>();
      } else {
        work_.tile.rows.size() > 8 ? sum_fp4<2>() : sum_fp4<1>();
      }
    } else if constexpr (Shared::kDequantizes || std::is_same_v<T, __nv_fp8_e4m3>) {
      sum_parts();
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

  /// The lane's upper row, of b.
  FULMEN_DEVICE int own_row() const {
    return panel_row(arguments_.params, work_.tile.column, warp_ / 4, 2) + warp_ % 4 * 16 +
           cuda::lane_index() / 4;
  }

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
    ring_.release();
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
#pragma unroll 1
    for (int k_tile = work_.k_tiles.begin; k_tile < work_.k_tiles.end; ++k_tile) {
      multiply_k_tile<kTransposed>(sums_,
                                   k_tile == work_.k_tiles.begin ? Sum::kReplace : Sum::kAdd);
    }
  }

  /// With no kOctets, by wgmma: half a K tile at a time, for want of registers.
  template <int kOctets>
  FULMEN_DEVICE void sum_fp4() {
    constexpr int kWidth = Shared::kK / 2;
    Fp4Operand<T> weights(arguments_.params, work_, own_row());
    weights.start(warp_);
    sums_.clear();
#pragma unroll 1
    for (int k_tile = work_.k_tiles.begin; k_tile < work_.k_tiles.end; ++k_tile) {
      const auto& stage = shared_.stages[ring_.stage()];
      weights.next_k_tile();
      ring_.wait_full();
      if constexpr (kOctets > 0) {
        weights.template multiply<kOctets>(stage.weights[warp_ / 4], stage.tokens, sums_);
      } else {
#pragma unroll
        for (int first = 0; first < Shared::kK; first += kWidth) {
          Operand<T, kWidth> operand;
          weights.dequantize(stage.weights[warp_ / 4], warp_, first, operand);
          wgmma_fence(sums_, operand);
          multiply(sums_, operand, Factor<decltype(stage.tokens), false>(stage.tokens, 0, first),
                   Sum::kAdd);
          wgmma_commit();
          wgmma_wait<0>(sums_, operand);
        }
      }
      ring_.release();
    }
    sums_.scale_rows({cuda::Fp4<T>::kUnit, cuda::Fp4<T>::kUnit});
  }

  /// Adds short sums up in fp32, at the same places as the large-M kernel.
  FULMEN_DEVICE void sum_parts() {
    const GemmParams& params = arguments_.params;
    const bool scaled = cuda::has_k_scales(params);
    const int row = own_row();
    Sums part;
    sums_.clear();
#pragma unroll 1
    for (int k_tile = work_.k_tiles.begin; k_tile < work_.k_tiles.end; ++k_tile) {
      const int place = scaled ? 0 : (k_tile - work_.k_tiles.begin) % kFp8Span;
      multiply_k_tile<false>(part, place == 0 ? Sum::kReplace : Sum::kAdd);
      if (scaled) {
        const KTileScales left{params.b_scale, params.n, work_.tile.group, k_tile};
        const KTileScales right{params.a_scale, params.m, work_.tile.group, k_tile};
        promote_scaled<kTokens>(sums_, 0, part, 0, {left.at(row), left.at(row + 8)},
                                [&](int j) { return right.at(work_.tile.rows.begin + j); });
      } else if (place + 1 == kFp8Span || k_tile + 1 == work_.k_tiles.end) {
        promote(sums_, 0, part);
      }
    }
  }

  const SmallMArguments& arguments_;
  Shared& shared_;
  const SmallMWork& work_;
  int warp_;
  Cursor<Shared::kStages> ring_;
  Sums sums_;
};

template <typename T, int kTokens, Stored kStored>
__global__ void __launch_bounds__(kSmallMThreads, SmallMShared<T, kTokens, kStored>::kNeighbours)
    small_m_gemm_kernel(const __grid_constant__ SmallMArguments arguments) {
  using Shared = SmallMShared<T, kTokens, kStored>;
  auto& shared = dynamic_shared<Shared>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) shared.pipeline.init(1, arrivals_of(8));
  publish_barriers(false);

  const SmallMWork work = SmallMWork::of<Shared>(arguments);
  if (const WeightGemmParams& params = arguments.params;
      Shared::kDequantizes && params.ends.data != nullptr) {
    if (work.tile.group == params.groups && warp == 0) {
      cuda::clear_tile(params, work.tile,
                       kSmallMWeights >> (params.activation == Activation::kSwiglu));
    }
    if (work.tile.group == params.groups || work.tile.rows.empty()) return;
  }
  if (warp == 8) {
    if (elect_one()) load_operands(arguments, shared, work);
    if (arguments.splits > 1) {
      meet_cluster();
      meet_cluster();
    }
    return;
  }
  SmallMMainloop<T, kTokens, kStored> sums(arguments, shared, work, warp);
  sums.prefetch();
  cudaGridDependencySynchronize();
  SmallMEpilogue store(arguments, shared, work, warp);
  sums.run();
  arguments.splits > 1 ? sync_cluster() : named_sync(1, 2 * kWarpgroup);
  store.run();
  if (arguments.splits > 1) meet_cluster();
}

template <typename T, int kTokens, Stored kStored>
void launch_small_m_as(const WeightGemmParams& params, const cuda::Launch& launch) {
  using Shared = SmallMShared<T, kTokens, kStored>;
  static_assert(Shared::kNeighbours * (sizeof(Shared) + 1024) <= kSharedMemoryLimit + 1024);
  const TileOrder order(params, kTokens, kSmallMWeights);
  const GemmParams stored = as_stored(params);
  const bool grouped = params.ends.data != nullptr;
  // Dequantising takes more warps than memory does.
  const int room =
      clustered_blocks(launch.multiprocessors) * (Shared::kDequantizes ? Shared::kNeighbours : 1);
  const int splits = grouped                  ? 1
                     : params.batch_invariant ? fixed_splits(stored, launch.multiprocessors)
                                              : k_splits(stored, order.count(), room);
  const int k_tiles = k_tile_count(stored);
  const SmallMArguments arguments{.a = {params, params.a, params.m, kTokens},
                                  .b = {stored, params.b, params.n, kPanelRows},
                                  .params = params,
                                  .order = order,
                                  .across = column_tiles(params, kSmallMWeights),
                                  .k_tiles = k_tiles,
                                  .splits = Divisor(splits),
                                  .early_k_tiles = splits > 1 && k_tiles / splits >= 32 ? 12 : 6,
                                  .out_in_fours = lies_in_runs(params, params.out, 4)};
  // Blocks that share a multiprocessor end far apart, and the last few can't keep memory busy.
  // Where long blocks are too many for one each, taking turns is faster. And the blocks of a
  // cluster are put side by side if they fit, which leaves other multiprocessors with none.
  const bool crowded = splits > 1 ? kTokens <= 16 && k_tiles / splits >= 16
                                  : k_tiles >= 32 && order.count() > launch.multiprocessors;
  const bool alone = !Shared::kDequantizes && crowded;
  const int bytes = max<int>(sizeof(Shared), alone ? kSharedMemoryLimit / 2 + 4096 : 0);
  const int blocks =
      grouped ? cuda::most_group_tiles(params, kTokens, arguments.across) : order.count() * splits;
  launch_kernel<small_m_gemm_kernel<T, kTokens, kStored>>(
      arguments, {blocks, kSmallMThreads, bytes, splits}, launch, "gemm");
}

template <typename T, Stored kStored>
void launch_small_m_with(const WeightGemmParams& params, const cuda::Launch& launch) {
  // Groups are uneven, so they get room for half as many rows again as their mean.
  const int rows =
      params.groups > 1 ? min(params.m, ceil_div(params.m, params.groups) / 2 * 3) : params.m;
  // The smallest tile sums 4-bit weights in an order of its own.
  const bool is_alike = kStored != Stored::kFp4 || !params.batch_invariant;
  if (rows <= 16 && is_alike) return launch_small_m_as<T, 16, kStored>(params, launch);
  if (rows <= 64) return launch_small_m_as<T, 64, kStored>(params, launch);
  if constexpr (sizeof(T) == 2 && kStored == Stored::kSame) {
    if (rows > 208) return launch_small_m_as<T, 2 * kDecodeRows, kStored>(params, launch);
    if (rows > 160) return launch_small_m_as<T, 208, kStored>(params, launch);
    if (rows > kDecodeRows) return launch_small_m_as<T, 160, kStored>(params, launch);
  }
  launch_small_m_as<T, kDecodeRows, kStored>(params, launch);
}

template <typename T>
void launch_small_m(const WeightGemmParams& params, const cuda::Launch& launch) {
  if constexpr (sizeof(T) == 2) {
    if (params.has_4_bits()) return launch_small_m_with<T, Stored::kFp4>(params, launch);
    if (params.b.dtype != params.a.dtype) {
      return launch_small_m_with<T, Stored::kBytes>(params, launch);
    }
  }
  launch_small_m_with<T, Stored::kSame>(params, launch);
}

}  // namespace fulmen::kernels::sm90

// The streamed product's arguments, shared memory and computing warpgroups.
#pragma once

#include "kernels/cuda/sm90/gemm_slabs.cuh"

namespace fulmen::kernels::sm90 {

/// Two consumer warpgroups, and then a warp that loads.
inline constexpr int kStreamedThreads = 2 * kWarpgroup + 32;

struct StreamedArguments {
  FactorMap a, b;
  GemmParams params;
  TileOrder order;
  int slabs;  ///< Along the sum.
  int splits;
};

struct StreamedWork {
  TileOrder::Place tile;
  int split;
  Range slabs;

  FULMEN_DEVICE explicit StreamedWork(const StreamedArguments& arguments)
      : tile(arguments.order.at(static_cast<int>(blockIdx.x) / arguments.splits)),
        split(static_cast<int>(blockIdx.x) % arguments.splits),
        slabs{split * arguments.slabs / arguments.splits,
              (split + 1) * arguments.slabs / arguments.splits} {}
};

/// With kWidens, b has 8 bits and only a is of type T.
template <typename T, int kTileTokens, bool kWidens>
struct StreamedShared {
  using Value = SumOf<T>;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kTerms = kWidens ? kSlabBytes : kSlabBytes / sizeof(T);

  struct Stage {
    Slabs<T, kSlabRows> weights[2];
    SharedTile<T, kTokens, kWidens ? kSlabBytes : kSlabBytes / 2> tokens;
  };

  /// Blocks on a multiprocessor.
  static constexpr int kNeighbours = sizeof(Stage) <= 24 * 1024 ? 2 : 1;
  static constexpr int kStages = 224 * 1024 / kNeighbours / sizeof(Stage);

  union {
    Stage stages[kStages];
    Value sums[kTokens][kStreamedRows + 4];  ///< Padded against bank conflicts.
  };
  Pipeline<kStages> pipeline;
};

template <typename T, int kTokens, bool kWidens>
class StreamedSums {
 public:
  using Shared = StreamedShared<T, kTokens, kWidens>;

  FULMEN_DEVICE StreamedSums(const StreamedArguments& arguments, Shared& shared,
                             const StreamedWork& work, int warp)
      : arguments_(arguments), shared_(shared), work_(work), warp_(warp), ring_(shared.pipeline) {}

  /// Leaves the block's sums in shared memory.
  FULMEN_DEVICE void run() {
    if constexpr (kWidens || std::is_same_v<T, __nv_fp8_e4m3>) {
      sum_parts();
    } else if (sizeof(T) == 2 && arguments_.b.turned) {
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

  /// Memory sets the pace, so a stage goes back as early as it can.
  template <bool kTurned>
  FULMEN_DEVICE void multiply_slab(Sums& sums, Sum sum) {
    const auto& stage = shared_.stages[ring_.stage()];
    const auto& weights = stage.weights[warp_ / 4];
    ring_.wait_full();
    if constexpr (kWidens) {
      Operand<T, kSlabBytes> wide;
      if (arguments_.params.b.dtype == DType::kInt8) {
        widen(weights, wide, [](std::uint32_t bytes) { return cuda::widen_int8<T>(bytes); });
      } else {
        widen(weights, wide, [](std::uint32_t bytes) { return cuda::widen_fp8<T>(bytes); });
      }
      begin_products(sums, wide);
      multiply(sums, wide, rows_of(stage.tokens), sum);
      commit_products();
      wait_products<0>(sums, wide);
    } else {
      begin_products(sums);
      multiply(sums, Factor<Slabs<T, kSlabRows>, kTurned>(weights, 0, 0), rows_of(stage.tokens),
               sum);
      commit_products();
      wait_products<0>(sums);
    }
    ring_.release();
  }

  /// Of every 16 terms of a row, a lane needs two that are neighbours and the two 8 further on.
  template <typename Convert>
  FULMEN_DEVICE void widen(const Slabs<T, kSlabRows>& weights, Operand<T, kSlabBytes>& wide,
                           const Convert& convert) const {
    const int lane = cuda::lane_index();
    const int start = weights.offset(warp_ % 4 * 16 + lane / 4, lane & 2);
#pragma unroll
    for (int step = 0; step < kSlabBytes / 16; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* words = reinterpret_cast<const std::uint32_t*>(
            &weights.bytes[(start ^ 16 * step) + half * 8 * kSlabBytes]);
        const uint2 pairs =
            convert(__byte_perm(words[0], words[2], lane % 2 == 0 ? 0x5410 : 0x7632));
        wide.pairs[4 * step + half] = pairs.x;
        wide.pairs[4 * step + 2 + half] = pairs.y;
      }
    }
  }

  template <bool kTurned>
  FULMEN_DEVICE void sum_directly() {
#pragma unroll 1
    for (int slab = work_.slabs.begin; slab < work_.slabs.end; ++slab) {
      multiply_slab<kTurned>(sums_, slab == work_.slabs.begin ? Sum::kReplace : Sum::kAdd);
    }
  }

  /// Adds short sums up in fp32, at the same places as the tiled kernel.
  FULMEN_DEVICE void sum_parts() {
    const GemmParams& params = arguments_.params;
    const bool scaled = cuda::scales_by_depth(params);
    const int row =
        slab_row(params, work_.tile.column, warp_ / 4, 2) + warp_ % 4 * 16 + cuda::lane_index() / 4;
    Sums part;
    sums_.clear();
#pragma unroll 1
    for (int slab = work_.slabs.begin; slab < work_.slabs.end; ++slab) {
      const int place = scaled ? 0 : (slab - work_.slabs.begin) % kFp8Span;
      multiply_slab<false>(part, place == 0 ? Sum::kReplace : Sum::kAdd);
      if (scaled) {
        const SlabScales left{params.b_scale, params.n, work_.tile.batch, slab};
        const SlabScales right{params.a_scale, params.m, work_.tile.batch, slab};
        promote_scaled<kTokens>(sums_, 0, part, 0, {left.at(row), left.at(row + 8)},
                                [&](int j) { return right.at(work_.tile.row * kTokens + j); });
      } else if (place + 1 == kFp8Span || slab + 1 == work_.slabs.end) {
        promote(sums_, 0, part);
      }
    }
  }

  const StreamedArguments& arguments_;
  Shared& shared_;
  const StreamedWork& work_;
  int warp_;
  Cursor<Shared::kStages> ring_;
  Sums sums_;
};

}  // namespace fulmen::kernels::sm90

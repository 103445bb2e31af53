// The streamed product's computing warpgroups.
#pragma once

#include "kernels/cuda/gemm/sm90/small_m/fp4_operand.cuh"

namespace fulmen::kernels::sm90 {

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

  /// The lane's upper row, of b.
  FULMEN_DEVICE int own_row() const {
    return slab_row(arguments_.params, work_.tile.column, warp_ / 4, 2) + warp_ % 4 * 16 +
           cuda::lane_index() / 4;
  }

  /// Memory sets the pace, so a stage goes back as early as it can.
  template <bool kTransposed>
  FULMEN_DEVICE void multiply_slab(Sums& sums, Sum sum) {
    const auto& stage = shared_.stages[ring_.stage()];
    const auto& weights = stage.weights[warp_ / 4];
    ring_.wait_full();
    if constexpr (Shared::kDequantizes) {
      Operand<T, kKTileBytes> wide;
      if (arguments_.params.b.dtype == DType::kInt8) {
        widen(weights, wide, [](std::uint32_t bytes) { return cuda::dequantize_int8<T>(bytes); });
      } else {
        widen(weights, wide, [](std::uint32_t bytes) { return cuda::dequantize_fp8<T>(bytes); });
      }
      wgmma_fence(sums, wide);
      multiply(sums, wide, rows_of(stage.tokens), sum);
      wgmma_commit();
      wgmma_wait<0>(sums, wide);
    } else {
      wgmma_fence(sums);
      multiply(sums, Factor<KTiles<T, kKTileRows>, kTransposed>(weights, 0, 0),
               rows_of(stage.tokens), sum);
      wgmma_commit();
      wgmma_wait<0>(sums);
    }
    ring_.release();
  }

  /// Of every 16 terms of a row, a lane needs two that are neighbours and the two 8 further on.
  template <typename Convert>
  FULMEN_DEVICE void widen(const KTiles<T, kKTileRows>& weights, Operand<T, kKTileBytes>& wide,
                           const Convert& convert) const {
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
        wide.pairs[4 * step + half] = pairs.x;
        wide.pairs[4 * step + 2 + half] = pairs.y;
      }
    }
  }

  template <bool kTransposed>
  FULMEN_DEVICE void sum_directly() {
#pragma unroll 1
    for (int slab = work_.slabs.begin; slab < work_.slabs.end; ++slab) {
      multiply_slab<kTransposed>(sums_, slab == work_.slabs.begin ? Sum::kReplace : Sum::kAdd);
    }
  }

  /// With no kOctets, by wgmma: half a slab at a time, for want of registers.
  template <int kOctets>
  FULMEN_DEVICE void sum_fp4() {
    constexpr int kWidth = Shared::kTerms / 2;
    Fp4Operand<T> nibbles(arguments_.params, work_, own_row());
    nibbles.start(warp_);
    sums_.clear();
#pragma unroll 1
    for (int slab = work_.slabs.begin; slab < work_.slabs.end; ++slab) {
      const auto& stage = shared_.stages[ring_.stage()];
      nibbles.next_slab();
      ring_.wait_full();
      if constexpr (kOctets > 0) {
        nibbles.template multiply<kOctets>(stage.weights[warp_ / 4], stage.tokens, sums_);
      } else {
#pragma unroll
        for (int first = 0; first < Shared::kTerms; first += kWidth) {
          Operand<T, kWidth> wide;
          nibbles.widen(stage.weights[warp_ / 4], warp_, first, wide);
          wgmma_fence(sums_, wide);
          multiply(sums_, wide, Factor<decltype(stage.tokens), false>(stage.tokens, 0, first),
                   Sum::kAdd);
          wgmma_commit();
          wgmma_wait<0>(sums_, wide);
        }
      }
      ring_.release();
    }
    sums_.scale_rows({cuda::Fp4<T>::kUnit, cuda::Fp4<T>::kUnit});
  }

  /// Adds short sums up in fp32, at the same places as the tiled kernel.
  FULMEN_DEVICE void sum_parts() {
    const GemmParams& params = arguments_.params;
    const bool scaled = cuda::scales_by_depth(params);
    const int row = own_row();
    Sums part;
    sums_.clear();
#pragma unroll 1
    for (int slab = work_.slabs.begin; slab < work_.slabs.end; ++slab) {
      const int place = scaled ? 0 : (slab - work_.slabs.begin) % kFp8Span;
      multiply_slab<false>(part, place == 0 ? Sum::kReplace : Sum::kAdd);
      if (scaled) {
        const KTileScales left{params.b_scale, params.n, work_.tile.group, slab};
        const KTileScales right{params.a_scale, params.m, work_.tile.group, slab};
        promote_scaled<kTokens>(sums_, 0, part, 0, {left.at(row), left.at(row + 8)},
                                [&](int j) { return right.at(work_.tile.rows.begin + j); });
      } else if (place + 1 == kFp8Span || slab + 1 == work_.slabs.end) {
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

}  // namespace fulmen::kernels::sm90

// The mma.sync kernel's mainloop for 4-bit weights.
//
// Each warp has 32 weights of its own and all of the tile's tokens, so no weight is dequantised
// twice, and they go from global memory straight to registers. The order of elements in a sum is
// free: a lane keeps a run of 32 from each of four rows, and reads the same elements of the tokens.
// Only those pass through the ring.
#pragma once

#include "kernels/cuda/gemm/sm80/block_work.cuh"
#include "kernels/cuda/quant/blocks.cuh"

namespace fulmen::kernels::sm80 {

/// For up to 8 kOctets tokens.
template <typename T, WeightElement kElement, int kOctets>
class FourBitSums {
 public:
  FULMEN_DEVICE FourBitSums(const GemmParams& params, const BlockWork& work, std::uint32_t ring)
      : work_(work),
        ring_(ring),
        k_(params.k),
        blocks_(params),
        loader_(params.a, work.place.batch, work.tokens, work.k_tiles.begin * kFourBitK) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int row = work.weights.row(work.weights.has(place_of(r)) ? place_of(r) : 0);
      values_[r] = static_cast<const std::uint8_t*>(params.b.data) +
                   params.b.offset(work.place.batch, row, 0);
      scales_[r] = blocks_.row(work.place.batch, row);
    }
  }

  /// Leaves the bits of the sums in `target`, which is the ring, as [token][weight].
  FULMEN_DEVICE void run(std::uint32_t* target) {
    const Range k_tiles = work_.k_tiles;
    cuda::pdl_wait();
    Runs next = fetch(k_tiles.begin);
#pragma unroll 1
    for (int i = 0; i < kUsualStages - 1; ++i) load_tokens(k_tiles.begin + i);
#pragma unroll 1
    for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
      const Runs runs = next;
      cuda::wait_chunks<kUsualStages - 2>();
      __syncthreads();
      next = fetch(k_tile + 1);
      load_tokens(k_tile + kUsualStages - 1);
      multiply(runs, stage_of(k_tile));
    }
    __syncthreads();
    target += cuda::lane_index() % 4 * 2 * kTile.sum_pitch();
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) {
      target[(i / 8 * 8 + i % 2) * kTile.sum_pitch() + place_of(i % 8 / 2)] =
          __float_as_uint(sums_[i / 8][i % 8] * blocks_.kUnit);
    }
  }

 private:
  static constexpr GemmTile kTile = kGemmTiles[kFourBitTile];
  static constexpr int kTokens = 8 * kOctets;
  static_assert(kTile.weights == kTile.threads() && kTokens <= kTile.tokens);

  struct Runs {
    uint4 values[4];
    std::uint32_t scales[4];
  };

  static FULMEN_DEVICE int place_of(int r) {
    return static_cast<int>(threadIdx.x) / 32 * 32 + 8 * r + cuda::lane_index() / 4;
  }

  FULMEN_DEVICE std::uint32_t stage_of(int k_tile) const {
    return ring_ + static_cast<unsigned>(k_tile) % kUsualStages * (2 * kTokens * kKTileBytes);
  }

  /// Zeros past the end.
  FULMEN_DEVICE Runs fetch(int k_tile) const {
    const int k = k_tile * kFourBitK + cuda::lane_index() % 4 * cuda::kBlockRun;
    Runs runs{};
    if (k >= k_ || k_tile >= work_.k_tiles.end) return runs;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      runs.values[r] = __ldg(reinterpret_cast<const uint4*>(values_[r] + k / 2));
      runs.scales[r] = blocks_.load(scales_[r], k);
    }
    return runs;
  }

  FULMEN_DEVICE void load_tokens(int k_tile) {
    const int left = k_ - k_tile * kFourBitK;
    if (k_tile < work_.k_tiles.end && left >= kFourBitK) {
      loader_.start(stage_of(k_tile));
      loader_.finish(stage_of(k_tile));
    } else if (k_tile < work_.k_tiles.end) {
      loader_.load_ragged(stage_of(k_tile), 0, left);
    }
    cuda::commit_chunks();
  }

  /// The lanes that read the tokens' second panel swap neighbouring words, and so meet the others
  /// in no bank.
  FULMEN_DEVICE void multiply(const Runs& runs, std::uint32_t stage) {
    const int quarter = cuda::lane_index() % 4;
    const int panel = quarter / 2;
    const int first =
        swizzled_offset(panel * kTokens + cuda::lane_index() / 4, quarter % 2 * 4 + panel);
    std::uint32_t scales[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) scales[r] = blocks_.decode(runs.scales[r]);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      uint4 w[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const uint4& run = runs.values[r];
        const std::uint32_t words[] = {run.x, run.y, run.z, run.w};
        const std::uint32_t word = panel == 0 ? words[part] : words[part ^ 1];
        w[r] = blocks_.eight(&word, scales[r], part / 2);
      }
      const auto* tokens =
          reinterpret_cast<const uint4*>(shared_pointer(stage + (first ^ 16 * part)));
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint4 x = tokens[octet * 8 * kKTileBytes / 16];
#pragma unroll
        for (int r = 0; r < 4; r += 2) {
          mma<T>(sums_[octet] + 2 * r, {{w[r].x, w[r + 1].x, w[r].y, w[r + 1].y}}, x.x, x.y);
          mma<T>(sums_[octet] + 2 * r, {{w[r].z, w[r + 1].z, w[r].w, w[r + 1].w}}, x.z, x.w);
        }
      }
    }
  }

  const BlockWork& work_;
  std::uint32_t ring_;
  int k_;
  cuda::Blocks<T, kElement, 2> blocks_;
  KTileLoader<T, kTokens, 2, kTile.threads(), false> loader_;
  const std::uint8_t* values_[4];
  const void* scales_[4];
  float sums_[kOctets][8] = {};
};

}  // namespace fulmen::kernels::sm80

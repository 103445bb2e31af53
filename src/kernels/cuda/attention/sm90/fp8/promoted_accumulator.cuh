// Long sums with an accumulator that is short.
//
// An FP8 wgmma cuts every term to 13 bits below the largest, which is soon the sum itself: after
// 16,384 equal terms nothing more is added. So the output moves now and then from the accumulator
// to a bank in shared memory. The bank holds bf16, and what that rounds off stays in the
// accumulator, so the move loses nothing and the buffer of the output's store has room for it.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/sm90/tma.cuh"

namespace fulmen::kernels::sm90::fp8 {

/// The keys that are summed between deposits.
inline constexpr int kDepositKeys = 960;

/// A warp's 16 rows. Each lane keeps its own elements, so only a change of use needs the others.
template <int kHeadDim>
class PromotedAccumulator {
 public:
  using Buffer = SharedTile<__nv_bfloat16, 16, kHeadDim>;

  /// Multiplies the rows that the bank holds.
  FULMEN_DEVICE void scale_rows(const float (&factors)[2]) {
    factors_[0] *= factors[0];
    factors_[1] *= factors[1];
  }

  /// Moves all but 2^-9 of the total into the bank.
  FULMEN_DEVICE void deposit(Accumulator<kHeadDim>& output, Buffer& buffer) {
    if (!used_) {
      wait_for_store();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) chunk(buffer, step) = {};
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      add_chunk(output, chunk(buffer, step), step);
      const auto take = [&](int i) {
        const std::uint32_t pair = cuda::pack_pair<__nv_bfloat16>(output[i], output[i + 1]);
        const float2 taken = cuda::unpack_pair<__nv_bfloat16>(pair);
        output[i] -= taken.x;
        output[i + 1] -= taken.y;
        return pair;
      };
      const int i = 8 * step;
      chunk(buffer, step) = {take(i), take(i + 2), take(i + 4), take(i + 6)};
    }
    factors_[0] = factors_[1] = 1.0F;
    used_ = true;
  }

  /// Adds the bank to the output and empties it. The warp may then write the buffer.
  FULMEN_DEVICE void withdraw(Accumulator<kHeadDim>& output, Buffer& buffer) {
    if (used_) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) add_chunk(output, chunk(buffer, step), step);
    }
    wait_for_store();
    *this = {};
  }

 private:
  static constexpr int kSteps = kHeadDim / 16;

  static FULMEN_DEVICE uint4& chunk(Buffer& buffer, int step) {
    return reinterpret_cast<uint4*>(buffer.bytes)[32 * step + cuda::lane_index()];
  }

  static FULMEN_DEVICE void wait_for_store() {
    wait_stores_read();
    __syncwarp();
  }

  FULMEN_DEVICE void add_chunk(Accumulator<kHeadDim>& output, uint4 words, int step) const {
    const std::uint32_t pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 held = cuda::unpack_pair<__nv_bfloat16>(pairs[pair]);
      const int i = 8 * step + 2 * pair;
      output[i] = fmaf(held.x, factors_[pair % 2], output[i]);
      output[i + 1] = fmaf(held.y, factors_[pair % 2], output[i + 1]);
    }
  }

  float factors_[2] = {0.0F, 0.0F};
  bool used_ = false;
};

}  // namespace fulmen::kernels::sm90::fp8

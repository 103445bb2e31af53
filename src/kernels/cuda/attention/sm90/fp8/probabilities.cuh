// The probabilities P in e4m3, and their product with V.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90::fp8 {

/// Tiles count their columns in 16 bits, so an FP8 one has half as many as it has elements.
template <int kRows, int kElements>
using Fp8Tile = SharedTile<__nv_fp8_e4m3, kRows, kElements / 2>;

/// A warp's 16 x kKeys. Each 16 keys are in lane_order.
template <int kKeys>
using Probs = Operand<__nv_fp8_e4m3, kKeys / 2>;

template <int kKeys>
FULMEN_DEVICE void round_probs(const Accumulator<kKeys>& powers, Probs<kKeys>& probs) {
#pragma unroll
  for (int word = 0; word < probs.kSize; ++word) {
    const int i = word / 2 * 8 + word % 2 * 2;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(probs.pairs[word])
        : "f"(powers[i]), "f"(powers[i + 1]), "f"(powers[i + 4]), "f"(powers[i + 5]));
  }
}

// d += a b with a in registers. The numbers are those of the asm operands after the accumulators.
#define FULMEN_ADD_PRODUCT(N, B, A0, A1, A2, A3)                                               \
  FULMEN_DEVICE void add_product(float(&d)[N / 2], const std::uint32_t* a, std::uint64_t b) {  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" FULMEN_NAMES_##N \
                 "}, {%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", 1, 1, 1;"                 \
                 : FULMEN_BIND_##N("+f")                                                       \
                 : "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                        \
  }
FULMEN_ADD_PRODUCT(64, 32, 33, 34, 35, 36)
FULMEN_ADD_PRODUCT(128, 64, 65, 66, 67, 68)
FULMEN_ADD_PRODUCT(256, 128, 129, 130, 131, 132)
#undef FULMEN_ADD_PRODUCT

/// Issues output += probabilities V, where V has a row for each dim.
template <int kHeadDim, typename Tile>
FULMEN_DEVICE void add_weighted(Accumulator<kHeadDim>& output,
                                const Probs<2 * Tile::kColumns>& probs, const Tile& values) {
  const auto factor = rows_of(values);
#pragma unroll
  for (int step = 0; step < probs.kSize / 4; ++step) {
    add_product(output.values, &probs.pairs[4 * step], factor.descriptor(step));
  }
}

}  // namespace fulmen::kernels::sm90::fp8

// Products of tiles, in fp32 or in pairs of bf16.
//
// The micro-kernel keeps a block of c in registers. Each step of the depth loads one row of a panel
// of b as vectors, and multiplies it by single elements of a, broadcast. A panel stays in the L1
// cache while all rows of a pass over it.
#if defined(FULMEN_CPU_MATMUL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_MATMUL_INL_H
#undef FULMEN_CPU_MATMUL_INL_H
#else
#define FULMEN_CPU_MATMUL_INL_H
#endif

#include <cstdint>

#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// 6 x 2 sums fit 16 registers and 6 x 4 fit 32, beside a row of b and an element of a. Either
/// hides the latency of two FMA units, and loads less than they compute.
inline constexpr int kBlockRows = 6;
inline constexpr int kBlockVectors = kRegisters / 8;

/// sum + a b. With kPairs, each lane of a and b is two bf16, and both products are added.
template <bool kPairs>
HWY_INLINE Floats multiply_add_lanes(Floats a, Floats b, Floats sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kPairs) {
    // As assembly, it needs no target of its own.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

/// The block of c that starts at (row, column).
template <bool kPairs, int kRows, int kVectors>
HWY_INLINE void multiply_block(const Product& product, int row, int column) {
  const std::int64_t a_row_step = product.transpose_a ? 1 : product.a.stride;
  const std::int64_t a_depth_step = product.transpose_a ? product.a.stride : 1;
  const float* a = product.a.data + row * a_row_step;
  const float* b = product.b.data + column;
  const Tile c = product.c.from(row, column);
  const bool accumulate = product.accumulate;

  Vectors<kVectors> sums[kRows];
  Vectors<kVectors> b_row;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) sums[i][j] = splat(0.0F);
  }
  // A c that is added to has usually left the cache since its last turn.
  for (int i = 0; accumulate && i < kRows; ++i) {
    for (int j = 0; j < kVectors * kLanes; j += kMaxLanes) __builtin_prefetch(c.row(i) + j);
  }

#pragma GCC unroll 2
  for (int step = product.depth; step > 0; --step) {
#pragma GCC unroll 8
    for (std::int64_t j = 0; j < kVectors; ++j) b_row[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Floats a_element = splat(a[i * a_row_step]);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] = multiply_add_lanes<kPairs>(a_element, b_row[j], sums[i][j]);
    }
    a += a_depth_step;
    b += product.b.stride;
  }

#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (std::int64_t j = 0; j < kVectors; ++j) {
      float* to = c.row(i) + j * kLanes;
      store(accumulate ? hn::Add(sums[i][j], load(to)) : sums[i][j], to);
    }
  }
}

/// One panel of columns, from `row` down: blocks of kRows, then a shorter one.
template <bool kPairs, int kRows, int kVectors>
HWY_NOINLINE void multiply_panel(const Product& product, int row, int column) {
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_block<kPairs, kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1) {
    if (row < product.rows) multiply_panel<kPairs, kRows - 1, kVectors>(product, row, column);
  }
}

/// The columns from `column` on: panels of kVectors, then a narrower one.
template <bool kPairs, int kRows, int kVectors>
HWY_INLINE void multiply_panels(const Product& product, int column) {
  for (; column + (kVectors - 1) * kLanes < product.columns; column += kVectors * kLanes) {
    multiply_panel<kPairs, kRows, kVectors>(product, 0, column);
  }
  if constexpr (kVectors > 1) multiply_panels<kPairs, kRows, kVectors - 1>(product, column);
}

template <bool kPairs>
void multiply(const Product& product) {
  if (product.rows <= 2) {
    // So few rows need wide panels to have enough sums in flight.
    multiply_panels<kPairs, 2, 4>(product, 0);
  } else {
    multiply_panels<kPairs, kBlockRows, kBlockVectors>(product, 0);
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

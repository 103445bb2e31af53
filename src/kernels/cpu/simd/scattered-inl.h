// Products of a few fp32 rows with keys and values that are read where they lie, in their own
// dtype.
//
// Lanes run along the head dim, so nothing is transposed or staged. The order of each sum is fixed:
// its bits depend neither on the other rows and keys of the call nor on the dtype that held them.
#if defined(FULMEN_CPU_SCATTERED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_SCATTERED_INL_H
#undef FULMEN_CPU_SCATTERED_INL_H
#else
#define FULMEN_CPU_SCATTERED_INL_H
#endif

#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// Rows that share each converted vector.
inline constexpr int kSharingRows = 4;

/// Asks for a vector that a later call reads. It goes to the L2 cache: a block of many heads would
/// push the block in use out of L1.
template <typename Stored>
HWY_INLINE void prefetch_ahead(const ScatteredProduct& product, int vector) {
  constexpr int kLine = kCacheLine / sizeof(Stored);
  if (product.ahead.data == nullptr) return;
  const Stored* from =
      static_cast<const Stored*>(product.ahead.data) + product.ahead.offsets[vector];
  for (int i = 0; i < product.size; i += kLine) __builtin_prefetch(from + i, 0, 2);
}

template <typename Format, int kRows>
HWY_NOINLINE void dot_rows(ScatteredProduct product) {
  using Stored = typename Format::Stored;
  constexpr int kKeys = 4 * (kRows + 1) <= kRegisters ? 4 : 2;
  const auto* data = static_cast<const Stored*>(product.b.data);
  for (int key = 0; key < product.count; key += kKeys) {
    const Stored* keys[kKeys];
    Vectors<kRows * kKeys> sums;
#pragma GCC unroll 4
    for (int j = 0; j < kKeys; ++j) {
      keys[j] = data + product.b.offsets[key + j];
      prefetch_ahead<Stored>(product, key + j);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kKeys; ++i) sums[i] = splat(0.0F);

    for (std::int64_t d = 0; d < product.size; d += kLanes) {
      Vectors<kKeys> k;
#pragma GCC unroll 4
      for (int j = 0; j < kKeys; ++j) k[j] = Format::read(keys[j] + d);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const Floats q = load(product.a.row(i) + d);
#pragma GCC unroll 4
        for (int j = 0; j < kKeys; ++j)
          sums[i * kKeys + j] = hn::MulAdd(q, k[j], sums[i * kKeys + j]);
      }
    }

    float dots[kRows * kKeys];
#pragma GCC unroll 4
    for (int i = 0; i < kRows * kKeys; i += 4) store_four_sums(sums + i, dots + i);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      std::memcpy(product.c.row(i) + key, dots + i * kKeys, kKeys * sizeof(float));
    }
  }
}

/// The columns from `column` on: panels of kVectors, then narrower ones.
template <typename Format, int kRows, int kVectors>
HWY_NOINLINE void add_panels(ScatteredProduct product, int column) {
  using Stored = typename Format::Stored;
  int ahead = column == 0 ? 0 : column * product.count / product.size;
  for (; column + kVectors * kLanes <= product.size; column += kVectors * kLanes) {
    // Each panel asks for its share of the vectors ahead.
    while (ahead * product.size < (column + kVectors * kLanes) * product.count) {
      prefetch_ahead<Stored>(product, ahead++);
    }
    const Stored* data = static_cast<const Stored*>(product.b.data) + column;
    const Tile c = product.c.from(0, column);
    Vectors<kVectors> sums[kRows];
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) sums[i][j] = load(c.row(i) + j * kLanes);
    }

    for (int key = 0; key < product.count; ++key) {
      const Stored* values = data + product.b.offsets[key];
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) {
        const Floats v = Format::read(values + j * kLanes);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          sums[i][j] = hn::MulAdd(splat(product.a.row(i)[key]), v, sums[i][j]);
        }
      }
    }

#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) store(sums[i][j], c.row(i) + j * kLanes);
    }
  }
  if constexpr (kVectors > 1) {
    if (column < product.size) add_panels<Format, kRows, kVectors / 2>(product, column);
  }
}

/// Runs the product on groups of kRows rows, then on a smaller one. Only the first prefetches.
template <typename Format, bool kDots, int kRows = kSharingRows>
HWY_INLINE void multiply_scattered(ScatteredProduct product) {
  for (; product.rows >= kRows; product.rows -= kRows) {
    if constexpr (kDots) {
      dot_rows<Format, kRows>(product);
    } else {
      add_panels<Format, kRows, kRows == 1 ? 8 : kRegisters / (kRows == 2 ? 4 : 8)>(product, 0);
    }
    product.a = product.a.from(kRows);
    product.c = product.c.from(kRows);
    product.ahead = {};
  }
  if constexpr (kRows > 1) multiply_scattered<Format, kDots, kRows - 1>(product);
}

template <bool kDots>
void multiply_scattered(const ScatteredProduct& product) {
  if (product.dtype == DType::kFloat32) {
    multiply_scattered<Float32Format, kDots>(product);
  } else if (product.dtype == DType::kBFloat16) {
    multiply_scattered<BFloat16Format, kDots>(product);
  } else if (product.dtype == DType::kFloat16) {
    multiply_scattered<Float16Format, kDots>(product);
  } else {
    multiply_scattered<Float8Format, kDots>(product);
  }
}

inline void dot_scattered(const ScatteredProduct& product) { multiply_scattered<true>(product); }
inline void add_scattered(const ScatteredProduct& product) { multiply_scattered<false>(product); }

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// Products of a few fp32 rows with a matrix that is read where it lies, in its own dtype.
//
// Memory bounds them, so each line that is read asks for the line that a later pass reads in its
// place. The order of each sum is fixed: its bits don't depend on the call's other rows or columns.
#if defined(FULMEN_CPU_STREAMED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_STREAMED_INL_H
#undef FULMEN_CPU_STREAMED_INL_H
#else
#define FULMEN_CPU_STREAMED_INL_H
#endif

#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// 3 x 4 sums fit 16 registers and 6 x 4 fit 32, beside a vector of each row of a and one of b.
inline constexpr int kStreamedRows = 3 * kRegisters / 16;
/// The vectors of b that one pass reads side by side, for dot products and for sums.
inline constexpr int kDotsPerPass = 4;
inline constexpr int kTermsPerPass = 8;

/// The end of a vector of b, which may be the end of its memory.
template <typename Format>
HWY_INLINE Floats read_part(const typename Format::Stored* from, int count) {
  std::array<typename Format::Stored, kLanes> lanes{};
  std::memcpy(lanes.data(), from, count * sizeof(lanes[0]));
  return Format::read(lanes.data());
}

/// How far the next pass's vectors lie from those of the pass at `first`; 0 if they don't exist.
HWY_INLINE std::int64_t next_pass(const ElementRows& b, int first, int per_pass) {
  return first + 2 * per_pass <= b.available ? per_pass * b.step : 0;
}

template <int kRows>
HWY_INLINE void add_products(Tile a, std::int64_t term, Floats b, int column,
                             Vectors<kDotsPerPass>* sums) {
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    sums[i][column] = hn::MulAdd(load(a.row(i) + term), b, sums[i][column]);
  }
}

/// Adds the dot products of kRows rows of a with the vectors of b from `first` on.
template <typename Format, int kRows>
HWY_NOINLINE void dot_pass(Tile a, const ElementRows& b, int first, Tile c) {
  using Stored = typename Format::Stored;
  constexpr int kLine = kCacheLine / sizeof(Stored);
  const Stored* vectors[kDotsPerPass];
  Vectors<kDotsPerPass> sums[kRows];
#pragma GCC unroll 4
  for (int j = 0; j < kDotsPerPass; ++j) {
    vectors[j] = static_cast<const Stored*>(b.first.data) + lesser(first + j, b.count - 1) * b.step;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) sums[i][j] = splat(0.0F);
  }

  const std::int64_t ahead = next_pass(b, first, kDotsPerPass);
  const std::int64_t size = b.first.size;
  std::int64_t term = 0;
  while (term + kLine <= size) {
#pragma GCC unroll 4
    for (const Stored* vector : vectors) __builtin_prefetch(vector + ahead + term);
#pragma GCC unroll 2
    for (int step = 0; step < kLine / kLanes; ++step, term += kLanes) {
#pragma GCC unroll 4
      for (int j = 0; j < kDotsPerPass; ++j) {
        add_products<kRows>(a, term, Format::read(vectors[j] + term), j, sums);
      }
    }
  }
  for (; term < size; term += kLanes) {
    const int count = static_cast<int>(size - term);
#pragma GCC unroll 4
    for (int j = 0; j < kDotsPerPass; ++j) {
      const Stored* from = vectors[j] + term;
      add_products<kRows>(
          a, term, count >= kLanes ? Format::read(from) : read_part<Format>(from, count), j, sums);
    }
  }

#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    float dots[kDotsPerPass];
    store_four_sums(sums[i], dots);
    for (int j = 0; j < kDotsPerPass; ++j) c.row(i)[first + j] += dots[j];
  }
}

/// Adds `terms` vectors of b from `data` on, each times its element of a, to kVectors of c.
template <typename Format, int kRows, int kVectors, bool kPartial = false>
HWY_INLINE void add_terms(Tile a, const typename Format::Stored* data, std::int64_t step, int terms,
                          std::int64_t ahead, Tile c, int count = 0) {
  constexpr int kLine = kCacheLine / sizeof(*data);
  Vectors<kVectors> sums[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) sums[i][j] = load(c.row(i) + j * kLanes);
  }
  for (int term = 0; term < terms; ++term, data += step) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      if (j * kLanes % kLine == 0) __builtin_prefetch(data + ahead + j * kLanes, 0, 2);
      const Floats b = kPartial ? read_part<Format>(data, count) : Format::read(data + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) sums[i][j] = hn::MulAdd(splat(a.row(i)[term]), b, sums[i][j]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) store(sums[i][j], c.row(i) + j * kLanes);
  }
}

/// Adds the terms from `first` on to kRows rows of c.
template <typename Format, int kRows>
HWY_NOINLINE void sum_pass(Tile a, const ElementRows& b, int first, Tile c) {
  constexpr int kVectors = kRows == 1 ? 8 : 4;
  const auto* data = static_cast<const typename Format::Stored*>(b.first.data) + first * b.step;
  const std::int64_t step = b.step;
  const std::int64_t ahead = next_pass(b, first, kTermsPerPass);
  const int terms = lesser(kTermsPerPass, b.count - first);
  const int size = b.first.size;
  a.data += first;
  int j = 0;
  for (; j + kVectors * kLanes <= size; j += kVectors * kLanes) {
    add_terms<Format, kRows, kVectors>(a, data + j, step, terms, ahead, c.from(0, j));
  }
  for (; j + kLanes <= size; j += kLanes) {
    add_terms<Format, kRows, 1>(a, data + j, step, terms, ahead, c.from(0, j));
  }
  if (j < size) {
    add_terms<Format, kRows, 1, true>(a, data + j, step, terms, ahead, c.from(0, j), size - j);
  }
}

/// One pass for the rows from `row` on: groups of kRows, then a smaller one.
template <typename Format, bool kDots, int kRows = kStreamedRows>
HWY_INLINE void stream_pass(const StreamedProduct& product, int first, int row = 0) {
  for (; row + kRows <= product.rows; row += kRows) {
    if constexpr (kDots) {
      dot_pass<Format, kRows>(product.a.from(row), product.b, first, product.c.from(row));
    } else {
      sum_pass<Format, kRows>(product.a.from(row), product.b, first, product.c.from(row));
    }
  }
  if constexpr (kRows > 1) stream_pass<Format, kDots, kRows - 1>(product, first, row);
}

template <typename Format, bool kDots>
void stream_as(const StreamedProduct& product) {
  for (int first = 0; first < product.b.count; first += kDots ? kDotsPerPass : kTermsPerPass) {
    stream_pass<Format, kDots>(product, first);
  }
}

template <bool kDots>
void stream(const StreamedProduct& product) {
  const DType dtype = product.b.first.dtype;
  if (dtype == DType::kFloat32) {
    stream_as<Float32Format, kDots>(product);
  } else if (dtype == DType::kBFloat16) {
    stream_as<BFloat16Format, kDots>(product);
  } else if (dtype == DType::kFloat16) {
    stream_as<Float16Format, kDots>(product);
  } else if (dtype == DType::kInt8) {
    stream_as<Int8Format, kDots>(product);
  } else {
    stream_as<Float8Format, kDots>(product);
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

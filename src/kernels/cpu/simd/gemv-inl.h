// Products of a few fp32 rows with a matrix that is read where it lies, in its own dtype.
//
// Memory bounds them. A pass reads several vectors of b side by side, and takes them far apart, so
// that the next pass goes on where each ended: the processor prefetches a few long streams better
// than one, and better than software does. A sum's bits don't depend on the other rows or columns.
#if defined(FULMEN_CPU_STREAMED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_STREAMED_INL_H
#undef FULMEN_CPU_STREAMED_INL_H
#else
#define FULMEN_CPU_STREAMED_INL_H
#endif

#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// 3 x 4 sums fit 16 registers and 6 x 4 fit 32, beside a vector of each row of a and one of b.
inline constexpr int kStreamedRows = 3 * kRegisters / 16;
/// The vectors of b that one pass reads side by side. Sums take twice as many when c is large, so
/// that they load and store it less often.
inline constexpr int kStreams = 4;

/// The vectors `first`, `first + spacing` and so on of b, `count` in all, and a part of each.
struct Pass {
  int first = 0;
  int spacing = 1;
  int count = 0;
  Range elements;

  /// Streams beyond `count` read the last vector again.
  [[nodiscard]] int vector(int stream) const { return first + min(stream, count - 1) * spacing; }
};

/// Covers `count` vectors of `size` elements, `streams` vectors and `piece` elements at a time.
/// A pass's vectors lie far apart if `spread`, and are neighbours otherwise.
template <typename Run>
HWY_INLINE void for_each_pass(int count, int size, int streams, int piece, bool spread,
                              const Run& run) {
  const int passes = ceil_div(count, streams);
  for (int i = 0; i < passes; ++i) {
    Pass pass;
    pass.first = spread ? i : i * streams;
    pass.spacing = spread ? passes : 1;
    pass.count = min(streams, ceil_div(count - pass.first, pass.spacing));
    for (int begin = 0; begin < size; begin += piece) {
      pass.elements = {begin, min(begin + piece, size)};
      run(pass);
    }
  }
}

/// The end of a vector of b, which may be the end of its memory.
template <typename Format>
HWY_NOINLINE Floats read_part(const typename Format::Stored* from, int count) {
  std::array<typename Format::Stored, kLanes> lanes{};
  std::memcpy(lanes.data(), from, min(count, kLanes) * sizeof(lanes[0]));
  return Format::read(lanes.data());
}

template <int kRows>
HWY_INLINE void add_dots(const Vectors<kStreams> (&sums)[kRows], const Pass& pass, Tile c) {
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    float dots[kStreams];
    store_four_sums(sums[i], dots);
    for (int j = 0; j < pass.count; ++j) c.row(i)[pass.first + j * pass.spacing] += dots[j];
  }
}

/// Adds the dot products of kRows rows of a with the pass's vectors.
template <typename Format, int kRows>
HWY_NOINLINE void dot_pass(Tile a, const ElementRows& b, const Pass& pass, Tile c) {
  using Stored = typename Format::Stored;
  const Stored* vectors[kStreams];
  Vectors<kStreams> sums[kRows];
  const std::int64_t end = pass.elements.end;
  const std::int64_t whole = end / kLanes * kLanes;
#pragma GCC unroll 4
  for (int j = 0; j < kStreams; ++j) {
    vectors[j] = static_cast<const Stored*>(b.first.data) + pass.vector(j) * b.step;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) sums[i][j] = splat(0.0F);
  }

  std::int64_t term = pass.elements.begin;
  if constexpr (kRows == 1) {
    for (; term + 2 * kLanes <= whole; term += 2 * kLanes) {
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j) {
        Vectors<2> pair;
        read_pair<Format>(vectors[j] + term, pair);
        sums[0][j] = hn::MulAdd(load(a.data + term), pair[0], sums[0][j]);
        sums[0][j] = hn::MulAdd(load(a.data + term + kLanes), pair[1], sums[0][j]);
      }
    }
  }
#pragma GCC unroll 1
  for (; term < whole; term += kLanes) {
    Vectors<kRows> terms;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) terms[i] = load(a.row(i) + term);
#pragma GCC unroll 4
    for (int j = 0; j < kStreams; ++j) {
      const Floats column = Format::read(vectors[j] + term);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) sums[i][j] = hn::MulAdd(terms[i], column, sums[i][j]);
    }
  }

  add_dots(sums, pass, c);
  for (int j = 0; whole < end && j < pass.count; ++j) {
    const int vector = pass.first + j * pass.spacing;
    const Stored* from = static_cast<const Stored*>(b.first.data) + vector * b.step + whole;
    const Floats rest = read_part<Format>(from, static_cast<int>(end - whole));
    for (int i = 0; i < kRows; ++i)
      c.row(i)[vector] += sum_of(hn::Mul(load(a.row(i) + whole), rest));
  }
}

/// Adds the pass's vectors, each times its element of a, to kVectors of c from `column` on.
template <typename Format, int kRows, int kVectors>
HWY_INLINE void add_terms(Tile a, const ElementRows& b, const Pass& pass, int column, Tile c) {
  using Stored = typename Format::Stored;
  const Stored* data = static_cast<const Stored*>(b.first.data) + pass.first * b.step + column;
  Vectors<kVectors> sums[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) sums[i][j] = load(c.row(i) + column + j * kLanes);
  }
  for (int term = 0; term < pass.count; ++term, data += pass.spacing * b.step) {
    const float* factors = a.data + pass.first + term * pass.spacing;
    Vectors<2> pair;
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      if constexpr (kVectors == 1) {
        pair[0] = read_part<Format>(data, pass.elements.end - column);
      } else if constexpr (kRows > 1) {
        pair[j % 2] = Format::read(data + j * kLanes);
      } else if (j % 2 == 0) {
        read_pair<Format>(data + j * kLanes, pair);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = hn::MulAdd(splat(factors[i * a.stride]), pair[j % 2], sums[i][j]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) store(sums[i][j], c.row(i) + column + j * kLanes);
  }
}

template <typename Format, int kRows>
HWY_NOINLINE void sum_pass(Tile a, ElementRows b, Pass pass, Tile c) {
  constexpr int kVectors = kRows == 1 ? 8 : 4;
  const int size = pass.elements.end;
  int column = 0;
  for (; column + kVectors * kLanes <= size; column += kVectors * kLanes) {
    add_terms<Format, kRows, kVectors>(a, b, pass, column, c);
  }
  for (; column + 2 * kLanes <= size; column += 2 * kLanes) {
    add_terms<Format, kRows, 2>(a, b, pass, column, c);
  }
  for (; column < size; column += kLanes) add_terms<Format, kRows, 1>(a, b, pass, column, c);
}

/// One pass for the rows from `row` on: groups of kRows, then a smaller one.
template <typename Format, bool kDots, int kRows = kStreamedRows>
HWY_INLINE void stream_pass(const StreamedProduct& product, const Pass& pass, int row = 0) {
  for (; row + kRows <= product.rows; row += kRows) {
    if constexpr (kDots) {
      dot_pass<Format, kRows>(product.a.from(row), product.b, pass, product.c.from(row));
    } else {
      sum_pass<Format, kRows>(product.a.from(row), product.b, pass, product.c.from(row));
    }
  }
  if constexpr (kRows > 1) stream_pass<Format, kDots, kRows - 1>(product, pass, row);
}

template <typename Format, bool kDots>
void stream_as(const StreamedProduct& product) {
  constexpr int kShortRow = 4096;
  const ElementRows& b = product.b;
  // By the step and not the size, which depends on the threads, as the order of a sum must not.
  const bool small_c = product.rows == 1 && b.step <= kShortRow;
  const int streams = kDots || small_c ? kStreams : 2 * kStreams;
  const int size = b.first.size;
  for_each_pass(b.count, size, streams, kDots ? kDotTerms : size, kDots || !product.in_order,
                [&](const Pass& pass) { stream_pass<Format, kDots>(product, pass); });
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

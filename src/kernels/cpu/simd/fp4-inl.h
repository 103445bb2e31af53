// Reads 4-bit weights (kernels/fp4.h), into a tile or straight into dot products. As fp32, an e2m1
// value has two bytes that can be other than 0, and a table gives each.
#if defined(FULMEN_CPU_FP4_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_FP4_INL_H
#undef FULMEN_CPU_FP4_INL_H
#else
#define FULMEN_CPU_FP4_INL_H
#endif

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/gemv-inl.h"
#include "kernels/cpu/simd/vector-inl.h"
#include "kernels/fp4.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// The values in 16 bytes, which are unpacked together. A row of NVFP4 may end in half a run.
inline constexpr int kFp4Run = 32;
inline constexpr int kFp4Vectors = kFp4Run / kLanes;

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE void read_fp4_codes(const std::uint8_t* from, Vectors<kFp4Vectors>& to) {
  for (int i = 0; i < kFp4Run; ++i) to[i] = splat(fp4::value_of(from[i / 2] >> i % 2 * 4 & 15));
}

#else

template <int kByte>
alignas(16) inline constexpr std::array kFp4Bytes = [] {
  std::array<std::uint8_t, 16> bytes{};
  for (unsigned code = 0; code < bytes.size(); ++code) {
    bytes[code] = std::bit_cast<unsigned>(fp4::value_of(code)) >> 8 * kByte & 255;
  }
  return bytes;
}();

/// A vector of codes widens to four of floats, and each 16 bytes of it to four lanes of those. This
/// says which of the run's bytes holds the code that must stand at each place, for the values to
/// come out in order.
inline constexpr std::array kFp4Sources = [] {
  std::array<std::uint8_t, max(kFp4Run, 4 * kLanes)> sources{};
  for (int i = 0; i < std::ssize(sources); ++i) {
    const int vector = i / (4 * kLanes) * 4 + i % 16 / 8 * 2 + i % 2;
    const int lane = i % (4 * kLanes) / 16 * 4 + i % 8 / 2;
    sources[i] = (vector * kLanes + lane) % kFp4Run / 2;
  }
  return sources;
}();

HWY_INLINE void read_fp4_codes(const std::uint8_t* from, Vectors<kFp4Vectors>& to) {
  const hn::Repartition<std::uint8_t, FloatTag> bytes;
  const hn::Repartition<std::uint16_t, FloatTag> pairs;
  const auto run = hn::LoadDup128(bytes, from);
#pragma GCC unroll 2
  for (int first = 0; first < kFp4Vectors; first += 4) {
    const auto sources = hn::LoadU(bytes, kFp4Sources.data() + first * kLanes);
    const auto both = hn::BitCast(pairs, hn::TableLookupBytes(run, sources));
    const auto codes =
        hn::And(hn::BitCast(bytes, hn::OddEven(hn::ShiftRight<4>(both), both)), hn::Set(bytes, 15));
    const auto low = hn::TableLookupBytes(hn::LoadDup128(bytes, kFp4Bytes<2>.data()), codes);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(bytes, kFp4Bytes<3>.data()), codes);
#pragma GCC unroll 2
    for (int i = 0; i < min(4, kFp4Vectors); i += 2) {
      const Ints tops = hn::BitCast(IntTag(), i == 0 ? hn::InterleaveLower(bytes, low, high)
                                                     : hn::InterleaveUpper(bytes, low, high));
      to[first + i] = from_bits(hn::ShiftLeft<16>(tops));
      to[first + i + 1] = from_bits(hn::And(tops, splat(-0x10000)));
    }
  }
}

#endif

template <DType kScales>
inline constexpr std::array kFp4Scales = [] {
  std::array<float, 256> scales{};
  for (unsigned byte = 0; byte < scales.size(); ++byte) scales[byte] = fp4::scale_of(byte, kScales);
  return scales;
}();

/// The `kCount` values of a row from `term` on, times their scales: a run or half of one.
template <DType kScales, int kCount>
HWY_INLINE void read_fp4(const Fp4Rows& rows, int row, std::size_t term, Vectors<kFp4Vectors>& to) {
  constexpr int kBlock = fp4::block_size(kScales);
  const std::uint8_t* values = rows.values + row * rows.step + term / 2;
  if constexpr (kCount == kFp4Run) {
    read_fp4_codes(values, to);
  } else {
    std::array<std::uint8_t, kFp4Run / 2> padded{};
    std::memcpy(padded.data(), values, kCount / 2);
    read_fp4_codes(padded.data(), to);
  }
  const ElementRows& blocks = rows.scales;
  const auto* scales = static_cast<const std::uint8_t*>(blocks.first.data) + row * blocks.step +
                       static_cast<std::int64_t>(term / kBlock) * blocks.first.stride;
#pragma GCC unroll 8
  for (int i = 0; i < kCount / kLanes; ++i) {
    const std::uint8_t scale = scales[i * kLanes / kBlock * blocks.first.stride];
    to[i] = hn::Mul(to[i], splat(kFp4Scales<kScales>[scale]));
  }
}

template <DType kScales, int kCount>
HWY_INLINE void load_fp4_run(const Fp4Rows& from, int row, int term, Tile to) {
  Vectors<kFp4Vectors> run;
  read_fp4<kScales, kCount>(from, row, term, run);
#pragma GCC unroll 8
  for (int i = 0; i < kCount / kLanes; ++i) store(run[i], to.row(row) + term + i * kLanes);
}

template <DType kScales>
void load_fp4_as(Fp4Rows from, Tile to) {
  const int size = from.scales.first.size * fp4::block_size(kScales);
  for (int row = 0; row < from.scales.count; ++row) {
    int term = 0;
    for (; term + kFp4Run <= size; term += kFp4Run) {
      load_fp4_run<kScales, kFp4Run>(from, row, term, to);
    }
    if (term < size) load_fp4_run<kScales, kFp4Run / 2>(from, row, term, to);
  }
}

inline void load_fp4(const Fp4Rows& from, Tile to) {
  if (from.scales.first.dtype == DType::kUInt8) {
    load_fp4_as<DType::kUInt8>(from, to);
  } else {
    load_fp4_as<DType::kFloat8E4M3>(from, to);
  }
}

template <DType kScales, int kCount, int kRows>
HWY_INLINE void add_fp4_run(Tile a, const Fp4Rows& b, const Pass& pass, int term,
                            Vectors<kStreams> (&sums)[kRows]) {
#pragma GCC unroll 4
  for (int j = 0; j < kStreams; ++j) {
    Vectors<kFp4Vectors> run;
    read_fp4<kScales, kCount>(b, pass.vector(j), term, run);
#pragma GCC unroll 8
    for (int v = 0; v < kCount / kLanes; ++v) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = hn::MulAdd(load(a.row(i) + term + v * kLanes), run[v], sums[i][j]);
      }
    }
  }
}

/// As `dot_pass`, with its sums in the same order.
template <DType kScales, int kRows>
HWY_NOINLINE void dot_fp4_pass(Tile a, Fp4Rows b, Pass pass, Tile c) {
  Vectors<kStreams> sums[kRows];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kStreams; ++i) sums[i / kStreams][i % kStreams] = splat(0.0F);
  int term = pass.elements.begin;
  for (; term + kFp4Run <= pass.elements.end; term += kFp4Run) {
    add_fp4_run<kScales, kFp4Run>(a, b, pass, term, sums);
  }
  if (term < pass.elements.end) add_fp4_run<kScales, kFp4Run / 2>(a, b, pass, term, sums);
  add_dots(sums, pass, c);
}

template <DType kScales>
void dot_fp4_as(Tile a, int rows, const Fp4Rows& b, Tile c) {
  static constexpr std::array<decltype(&dot_fp4_pass<kScales, 1>), kMostFp4DotRows> kPasses{
      dot_fp4_pass<kScales, 1>, dot_fp4_pass<kScales, 2>, dot_fp4_pass<kScales, 3>,
      dot_fp4_pass<kScales, 4>};
  const int size = b.scales.first.size * fp4::block_size(kScales);
  for_each_pass(b.scales.count, size, kStreams, kDotTerms, /*spread=*/true,
                [&](const Pass& pass) { kPasses[rows - 1](a, b, pass, c); });
}

inline void dot_fp4(Tile a, int rows, const Fp4Rows& b, Tile c) {
  if (b.scales.first.dtype == DType::kUInt8) {
    dot_fp4_as<DType::kUInt8>(a, rows, b, c);
  } else {
    dot_fp4_as<DType::kFloat8E4M3>(a, rows, b, c);
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

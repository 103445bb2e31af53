// Reads integer weights (kernels/integers.h), into a panel or straight into dot products.
//
// Both work on whole words of 8 or 4 values, the word's fields, and never shuffle those. For dot
// products a lane takes one word of a run, and `a` is arranged to match. A field is masked where it
// lies, and its place value is divided out of a beforehand, so a vector of weights costs a mask, a
// conversion and an FMA. The zero point and the scale are applied once for the run.
#if defined(FULMEN_CPU_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_INTEGERS_INL_H
#undef FULMEN_CPU_INTEGERS_INL_H
#else
#define FULMEN_CPU_INTEGERS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd/gemv-inl.h"
#include "kernels/cpu/simd/vector-inl.h"
#include "kernels/integers.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// A vector of words, with kFields values in each.
template <int kFields>
struct IntegerRun {
  static constexpr int kBits = 32 / kFields;
  static constexpr int kMask = (1 << kBits) - 1;
  static constexpr int kSize = kFields * kLanes;
  /// An arranged run of a has a vector for each field, and then minus their sum.
  static constexpr int kArranged = kSize + kLanes;

  /// Adding 128 to 8-bit values and zero points leaves their differences, and no sign.
  static HWY_INLINE Ints without_signs(Ints words) {
    return kBits == 4 ? words : hn::Xor(words, splat(static_cast<int>(0x80808080U)));
  }
  static HWY_INLINE Floats zeros(Ints groups) {
    const Ints zero = kBits == 4 ? hn::ShiftRight<24>(hn::ShiftLeft<24>(groups))
                                 : hn::And(without_signs(groups), splat(0xFF));
    return hn::ConvertTo(FloatTag(), zero);
  }
  static HWY_INLINE Floats scales(Ints groups) { return from_bits(hn::And(groups, splat(~0xFF))); }

  /// What `field` is too large by. The last is shifted down, as its top bit would be a sign.
  static constexpr float place_value(int i) {
    return i == kFields - 1 ? 1 : static_cast<float>(1 << kBits * i);
  }
  static HWY_INLINE Floats field(Ints words, int i) {
    if (i < kFields - 1) {
      return hn::ConvertTo(FloatTag(), hn::And(words, splat(kMask << kBits * i)));
    }
    const auto top = hn::ShiftRight<32 - kBits>(hn::BitCast(hn::RebindToUnsigned<IntTag>(), words));
    return hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), top));
  }
};

template <int kFields>
void arrange_as(const float* from, int size, float* to) {
  using Run = IntegerRun<kFields>;
  for (int first = 0; first < size; first += Run::kSize, to += Run::kArranged) {
    alignas(kCacheLine) std::array<float, Run::kSize> run{};
    if (first + Run::kSize <= size) {
      std::copy_n(from + first, Run::kSize, run.begin());
    } else {
      std::copy(from + first, from + size, run.begin());
    }
    transpose({run.data(), kFields}, kFields, {to, kLanes});
    Floats sum = splat(0.0F);
#pragma GCC unroll 8
    for (int i = 0; i < kFields; ++i) {
      const Floats terms = load(to + i * kLanes);
      sum = hn::Sub(sum, terms);
      store(hn::Mul(terms, splat(1 / Run::place_value(i))), to + i * kLanes);
    }
    store(sum, to + Run::kSize);
  }
}

inline void arrange_for_integers(const float* from, int size, int packing, float* to) {
  packing == 2 ? arrange_as<8>(from, size, to) : arrange_as<4>(from, size, to);
}

/// The word of each lane's group, for the `count` elements of a row from `term` on.
template <int kFields>
HWY_INLINE Ints groups_by_lane(const IntegerRows& b, const std::int32_t* groups, int term,
                               int count) {
  const Ints places = hn::Iota(IntTag(), 0);
  Ints words = splat(groups[b.group_at(term)]);
  for (int i = integers::kLeastGroup; i < count; i += integers::kLeastGroup) {
    words = hn::IfThenElse(hn::Lt(places, splat(i / kFields)), words,
                           splat(groups[b.group_at(term + i)]));
  }
  return words;
}

/// For kCount of the streams, from `first` on. A part is one chain of FMAs, so several go together.
template <int kFields, int kCount, int kRows>
HWY_INLINE void add_integer_runs(Tile a, const Ints (&words)[kCount], const Ints (&groups)[kCount],
                                 int first, Vectors<kStreams> (&sums)[kRows]) {
  using Run = IntegerRun<kFields>;
  Vectors<kCount> parts[kRows];
#pragma GCC unroll 9
  for (int f = 0; f <= kFields; ++f) {
    Vectors<kCount> values;
#pragma GCC unroll 4
    for (int j = 0; j < kCount; ++j) {
      values[j] = f < kFields ? Run::field(words[j], f) : Run::zeros(groups[j]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kCount; ++i) {
      const Floats terms = load(a.row(i / kCount) + f * kLanes);
      Floats& part = parts[i / kCount][i % kCount];
      part =
          f == 0 ? hn::Mul(terms, values[i % kCount]) : hn::MulAdd(terms, values[i % kCount], part);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kCount; ++i) {
    Floats& sum = sums[i / kCount][first + i % kCount];
    sum = hn::MulAdd(parts[i / kCount][i % kCount], Run::scales(groups[i % kCount]), sum);
  }
}

/// A row's sums have the same order for any kRows. `a` is arranged.
template <int kFields, int kRows>
HWY_NOINLINE void dot_integers_pass(Tile a, IntegerRows b, Pass pass, Tile c) {
  using Run = IntegerRun<kFields>;
  Vectors<kStreams> sums[kRows];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kStreams; ++i) sums[i / kStreams][i % kStreams] = splat(0.0F);
  const std::uint8_t* values[kStreams];
  const std::int32_t* groups[kStreams];
  for (int j = 0; j < kStreams; ++j) {
    values[j] = b.values + pass.vector(j) * b.step;
    groups[j] = b.groups + pass.vector(j) * b.group_step;
  }
  int term = pass.elements.begin;
  const auto add_run = [&](const auto& words_at, const auto& groups_at) HWY_ATTR {
    const Tile run = a.from(0, term / Run::kSize * Run::kArranged);
    constexpr int kCount = kRows == 1 ? kStreams : 2;
#pragma GCC unroll 2
    for (int first = 0; first < kStreams; first += kCount) {
      Ints words[kCount];
      Ints own_groups[kCount];
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) {
        words[j] = Run::without_signs(words_at(values[first + j] + term / kFields * 4));
        own_groups[j] = groups_at(groups[first + j]);
      }
      add_integer_runs<kFields>(run, words, own_groups, first, sums);
    }
    term += Run::kSize;
  };
  const auto whole = [](const std::uint8_t* from) HWY_ATTR {
    return hn::LoadU(IntTag(), reinterpret_cast<const std::int32_t*>(from));
  };
  if (1 << b.shift >= Run::kSize) {
    while (term + Run::kSize <= pass.elements.end) {
      const std::int64_t group = b.group_at(term);
      add_run(whole, [&](const std::int32_t* row) HWY_ATTR { return splat(row[group]); });
    }
  }
  while (term + Run::kSize <= pass.elements.end) {
    add_run(whole, [&](const std::int32_t* row)
                       HWY_ATTR { return groups_by_lane<kFields>(b, row, term, Run::kSize); });
  }
  if (const int rest = pass.elements.end - term; rest > 0) {
    add_run(
        [&](const std::uint8_t* from) HWY_ATTR {
          std::array<std::int32_t, kLanes> words{};
          std::memcpy(words.data(), from, min(rest / kFields, kLanes) * sizeof(words[0]));
          return hn::LoadU(IntTag(), words.data());
        },
        [&](const std::int32_t* row)
            HWY_ATTR { return groups_by_lane<kFields>(b, row, term, rest); });
  }
  add_dots(sums, pass, c);
}

template <int kFields>
void dot_integers_as(Tile a, int rows, const IntegerRows& b, Tile c) {
  static constexpr std::array<decltype(&dot_integers_pass<kFields, 1>), 4> kPasses{
      dot_integers_pass<kFields, 1>, dot_integers_pass<kFields, 2>, dot_integers_pass<kFields, 3>,
      dot_integers_pass<kFields, 4>};
  constexpr int kMost = kPasses.size();
  for_each_pass(b.count, b.size, kStreams, kDotTerms, /*spread=*/true, [&](const Pass& pass) {
    for (int row = 0; row < rows; row += kMost) {
      kPasses[min(rows - row, kMost) - 1](a.from(row), b, pass, c.from(row));
    }
  });
}

inline void dot_integers(Tile a, int rows, const IntegerRows& b, Tile c) {
  b.packing == 2 ? dot_integers_as<8>(a, rows, b, c) : dot_integers_as<4>(a, rows, b, c);
}

/// A lane takes a row of the weight. Only its words are transposed, and not its values.
template <int kFields>
void load_integers_as(const IntegerRows& b, Tile to) {
  using Run = IntegerRun<kFields>;
  constexpr int kWords = integers::kLeastGroup / kFields;
  alignas(kCacheLine) std::array<float, kLanes * kWords> rows{};
  alignas(kCacheLine) std::array<float, kLanes * kWords> columns{};
  alignas(kCacheLine) std::array<std::int32_t, kLanes> row_groups{};
  for (int first = 0; first < b.size; first += integers::kLeastGroup) {
    for (int row = 0; row < b.count; ++row) {
      std::memcpy(&rows[row * kWords], b.values + row * b.step + first / kFields * 4, 4 * kWords);
      row_groups[row] = b.groups[row * b.group_step + b.group_at(first)];
    }
    transpose({rows.data(), kWords}, kWords, {columns.data(), kLanes});
    const Ints groups = hn::Load(IntTag(), row_groups.data());
    for (int word = 0; word < kWords; ++word) {
      Ints words = Run::without_signs(bits_of(load(&columns[word * kLanes])));
#pragma GCC unroll 8
      for (int f = 0; f < kFields; ++f, words = hn::ShiftRight<Run::kBits>(words)) {
        store(hn::Mul(hn::Sub(Run::field(words, 0), Run::zeros(groups)), Run::scales(groups)),
              to.row(first + word * kFields + f));
      }
    }
  }
}

inline void load_integers(const IntegerRows& from, Tile to) {
  from.packing == 2 ? load_integers_as<8>(from, to) : load_integers_as<4>(from, to);
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

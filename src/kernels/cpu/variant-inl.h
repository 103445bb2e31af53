// What the variants of attention do to a row of scores or weights. Plain attention runs none of it.
#if defined(FULMEN_CPU_VARIANT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_VARIANT_INL_H
#undef FULMEN_CPU_VARIANT_INL_H
#else
#define FULMEN_CPU_VARIANT_INL_H
#endif

#include <array>
#include <cstdint>

#include "kernels/cpu/epilogue-inl.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// cap * tanh(score / cap). Near 0, where 1 - e^-2x cancels, Lambert's continued fraction takes
/// over, so a large cap costs no accuracy.
HWY_INLINE Floats capped(Floats score, Floats cap, Floats inverse_cap) {
  const Floats one = splat(1.0F);
  const Floats x = hn::Abs(hn::Mul(score, inverse_cap));
  const Floats square = hn::Mul(x, x);
  const Floats above =
      hn::MulAdd(hn::MulAdd(square, splat(1 / 945.0F), splat(1 / 9.0F)), square, one);
  const Floats below =
      hn::MulAdd(hn::MulAdd(square, splat(1 / 63.0F), splat(4 / 9.0F)), square, one);
  const Floats decay = exp_of_nonpositive(hn::Mul(x, splat(-2.0F)));
  const auto near = hn::Lt(x, splat(0.75F));
  const Floats far = hn::CopySignToAbs(hn::Mul(cap, hn::Sub(one, decay)), score);
  return hn::Div(hn::IfThenElse(near, hn::Mul(score, above), far),
                 hn::IfThenElse(near, below, hn::Add(one, decay)));
}

inline void change_scores(ScoreRow row) {
  const Floats scale = splat(row.scale);
  const Floats cap = splat(row.softcap);
  const Floats inverse_cap = splat(row.softcap > 0 ? 1 / row.softcap : 0.0F);
  for (int j = 0; j < row.keys.size(); j += kLanes) {
    Floats score = hn::Mul(load(row.values + j), scale);
    if (row.softcap > 0) {
      score = capped(score, cap, inverse_cap);
      if (row.slopes != nullptr) {
        const Floats tanh = hn::Mul(score, inverse_cap);
        store(hn::Mul(scale, hn::NegMulAdd(tanh, tanh, splat(1.0F))), row.slopes + j);
      }
    } else if (row.slopes != nullptr) {
      store(scale, row.slopes + j);
    }
    if (row.bias != nullptr) score = hn::Add(score, load(row.bias + j));
    if (row.alibi_slope != 0) {
      const Ints ahead =
          hn::Add(hn::Iota(IntTag(), 0), splat(row.keys.begin + j - row.origin.near));
      const Floats distance =
          hn::Add(hn::ConvertTo(FloatTag(), hn::Abs(ahead)), splat(row.origin.beyond));
      score = hn::NegMulAdd(splat(row.alibi_slope), distance, score);
    }
    if (row.mask != nullptr) {
      score = hn::IfThenElse(hn::Eq(load(row.mask + j), splat(0.0F)), splat(-kInfinity), score);
    }
    store(score, row.values + j);
  }
}

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE void draw_words(const DropoutRow& row, int column, std::uint32_t* first,
                           std::uint32_t* second) {
  const PhiloxWords words = row.stream.draw(row.query, column);
  *first = DropoutStream::is_later(row.query) ? words.z : words.x;
  *second = DropoutStream::is_later(row.query) ? words.w : words.y;
}

#else

/// The row's two words of each of kLanes draws, from `column` on. A word lies in the low half of a
/// 64-bit lane, where the multiplier wants it, so the even and the odd draws go separately.
HWY_INLINE void draw_words(const DropoutRow& row, int column, std::uint32_t* first,
                           std::uint32_t* second) {
  const hn::RebindToUnsigned<FloatTag> tag;
  const hn::Repartition<std::uint64_t, FloatTag> wide;
  using Words = hn::Vec<decltype(tag)>;
  const PhiloxWords counter = row.stream.counter(row.query, column);
  Words results[2][2];
  for (std::uint32_t odd = 0; odd < 2; ++odd) {
    Words x = hn::Add(hn::Iota(tag, 0), hn::Set(tag, counter.x + odd));
    Words y = hn::Set(tag, counter.y);
    Words z = hn::Set(tag, counter.z);
    Words w = hn::Set(tag, counter.w);
#pragma GCC unroll 8
    for (std::uint32_t round = 0; round < DropoutStream::kRounds; ++round) {
      const auto of_x = hn::MulEven(x, hn::Set(tag, kPhiloxFirstFactor));
      const auto of_z = hn::MulEven(z, hn::Set(tag, kPhiloxSecondFactor));
      y = hn::Xor(y, hn::Set(tag, row.stream.identity.x + round * kPhiloxFirstStep));
      w = hn::Xor(w, hn::Set(tag, row.stream.identity.y + round * kPhiloxSecondStep));
      x = hn::Xor(hn::BitCast(tag, hn::ShiftRight<32>(of_z)), y);
      z = hn::Xor(hn::BitCast(tag, hn::ShiftRight<32>(of_x)), w);
      y = hn::BitCast(tag, of_z);
      w = hn::BitCast(tag, of_x);
    }
    results[odd][0] = DropoutStream::is_later(row.query) ? z : x;
    results[odd][1] = DropoutStream::is_later(row.query) ? w : y;
  }
  for (int word = 0; word < 2; ++word) {
    const Words odd = hn::BitCast(tag, hn::ShiftLeft<32>(hn::BitCast(wide, results[1][word])));
    hn::StoreU(hn::OddEven(odd, results[0][word]), tag, word == 0 ? first : second);
  }
}

#endif

inline void dropout_factors(DropoutRow row, float* to) {
  constexpr int kStep = DropoutStream::kKeyStep;
  constexpr int kRun = DropoutStream::kKeyRun;
  const int runs = ceil_div(row.keys.size(), kRun);
  std::array<std::uint32_t, kMaxScoreKeys / kRun * kStep> first;
  std::array<std::uint32_t, kMaxScoreKeys / kRun * kStep> second;
  for (int i = 0; i < runs * kStep; i += kLanes) {
    draw_words(row, DropoutStream::column_of(row.keys.begin) + i, &first[i], &second[i]);
  }

  const auto threshold = static_cast<int>(row.threshold);
  const float factor = row.factor;
  for (int run = 0; run < runs; ++run) {
    std::array<int, kRun> bits;
    for (int i = 0; i < kStep; ++i) {
      bits[i] = static_cast<int>(first[run * kStep + i] & 0xFFFF);
      bits[i + kStep] = static_cast<int>(first[run * kStep + i] >> 16);
      bits[i + 2 * kStep] = static_cast<int>(second[run * kStep + i] & 0xFFFF);
      bits[i + 3 * kStep] = static_cast<int>(second[run * kStep + i] >> 16);
    }
    for (int i = 0; i < kRun; i += kLanes) {
      const auto dropped = hn::Lt(hn::LoadU(IntTag(), bits.data() + i), splat(threshold));
      store(hn::IfThenZeroElse(hn::RebindMask(FloatTag(), dropped), splat(factor)),
            to + run * kRun + i);
    }
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

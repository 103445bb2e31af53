// What score modifiers do to a row of scores or probabilities. Plain attention runs none of it.
#if defined(FULMEN_CPU_SCORE_MOD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_SCORE_MOD_INL_H
#undef FULMEN_CPU_SCORE_MOD_INL_H
#else
#define FULMEN_CPU_SCORE_MOD_INL_H
#endif

#include <array>
#include <cstdint>

#include "kernels/cpu/simd/epilogue-inl.h"
#include "kernels/cpu/simd/vector-inl.h"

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

inline void modify_scores(const ScoreModParams& mod_params, ScoreRow row) {
  const float softcap = mod_params.softcap;
  const Floats scale = splat(row.scale);
  const Floats cap = splat(softcap);
  const Floats inverse_cap = splat(softcap > 0 ? 1 / softcap : 0.0F);
  for (int j = 0; j < row.keys.size(); j += kLanes) {
    Floats score = hn::Mul(load(row.values + j), scale);
    if (softcap > 0) {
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

/// Those of a row of scores, in kernels/dropout.h's terms.
inline constexpr int kMaxCells = kMaxScoreKeys / 8;
using CellPlanes = std::array<std::array<std::uint32_t, kMaxCells>, 8>;

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE void draw_planes(const DropoutRow& row, int column, int upper, CellPlanes& planes,
                            int at) {
  const PhiloxWords words = row.stream.draw(DropoutStream::cell_row(row.query), column, upper);
  for (int i = 0; i < 4; ++i) planes[4 * upper + i][at] = words.word(i);
}

#else

/// Four planes of each of kLanes cells, from `column` on. A word lies in the low half of a 64-bit
/// lane, where the multiplier wants it, so the even and the odd cells go separately.
HWY_INLINE void draw_planes(const DropoutRow& row, int column, int upper, CellPlanes& planes,
                            int at) {
  const hn::RebindToUnsigned<FloatTag> tag;
  const hn::Repartition<std::uint64_t, FloatTag> wide;
  using Words = hn::Vec<decltype(tag)>;
  const PhiloxWords counter = row.stream.counter(DropoutStream::cell_row(row.query), column, upper);
  Words results[2][4];
  for (std::uint32_t odd = 0; odd < 2; ++odd) {
    Words x = hn::Add(hn::ShiftLeft<1>(hn::Iota(tag, odd)), hn::Set(tag, counter.x));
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
    results[odd][0] = x, results[odd][1] = y, results[odd][2] = z, results[odd][3] = w;
  }
  for (int i = 0; i < 4; ++i) {
    const Words odd = hn::BitCast(tag, hn::ShiftLeft<32>(hn::BitCast(wide, results[1][i])));
    hn::StoreU(hn::OddEven(odd, results[0][i]), tag, &planes[4 * upper + i][at]);
  }
}

#endif

inline void dropout_factors(DropoutRow row, float* to) {
  constexpr int kSquare = DropoutStream::kSquare;
  const int squares = ceil_div(row.keys.size(), kSquare);
  CellPlanes planes;
  std::array<std::uint32_t, kMaxCells> cells;
  for (int at = 0; at < 2 * squares; at += kLanes) {
    for (int upper = 0; upper < 2; ++upper) {
      draw_planes(row, DropoutStream::cell_column(row.keys.begin) + at, upper, planes, at);
    }
    for (int i = 0; i < kLanes; ++i) {
      cells[at + i] = row.threshold->exceeds([&](int plane) { return planes[plane][at + i]; });
    }
  }

  static constexpr std::array<int, kSquare> kKeyBits{
      1 << 0, 1 << 1, 1 << 2,  1 << 3,  1 << 4,  1 << 5,  1 << 6,  1 << 7,
      1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 15};
  const int shift = DropoutStream::bit_of(row.query, 0);
  for (int square = 0; square < squares; ++square) {
    const auto keys = static_cast<int>((cells[2 * square] >> shift & 0x0F0F) |
                                       (cells[2 * square + 1] >> shift & 0x0F0F) << 4);
    for (int i = 0; i < kSquare; i += kLanes) {
      const auto dropped = hn::TestBit(splat(keys), hn::LoadU(IntTag(), kKeyBits.data() + i));
      store(hn::IfThenZeroElse(hn::RebindMask(FloatTag(), dropped), splat(row.factor)),
            to + square * kSquare + i);
    }
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// The exponential that softmax needs.
#if defined(FULMEN_CPU_EXP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_EXP_INL_H
#undef FULMEN_CPU_EXP_INL_H
#else
#define FULMEN_CPU_EXP_INL_H
#endif

#include <array>
#include <cstddef>
#include <numbers>

#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// 2^f on [-0.5, 0.5], highest power first: the minimax polynomial among those that give 1 at 0.
inline constexpr std::array kExp2Polynomial{0.0013264727F, 0.009671513F, 0.055507336F,
                                            0.24022242F,   0.693147F,    1.0F};

/// Replaces each x <= 0 by e^x, as 2^n 2^f with n whole. NaN stays NaN. Results near or below the
/// smallest normal float are exactly 0, so none is denormal.
///
/// One vector is a long chain of dependent steps, so several take each step together.
template <int kCount>
HWY_INLINE void exp_nonpositive(Vectors<kCount>& x) {
  // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
  const Floats shift = splat(0x1.8p23F + 127.0F);
  const Floats log2e = splat(std::numbers::log2e_v<float>);
  Vectors<kCount> fraction;
  Vectors<kCount> power;
  Vectors<kCount> y;
  for (int i = 0; i < kCount; ++i) {
    const Floats shifted = hn::MulAdd(x[i], log2e, shift);
    const auto underflow = hn::Lt(x[i], splat(-87.0F));
    fraction[i] = hn::IfThenZeroElse(underflow, hn::MulAdd(x[i], log2e, hn::Sub(shift, shifted)));
    power[i] = hn::IfThenZeroElse(underflow, from_bits(hn::ShiftLeft<23>(bits_of(shifted))));
    y[i] = splat(kExp2Polynomial[0]);
  }
  for (std::size_t term = 1; term < kExp2Polynomial.size(); ++term) {
    for (int i = 0; i < kCount; ++i) {
      y[i] = hn::MulAdd(y[i], fraction[i], splat(kExp2Polynomial[term]));
    }
  }
  for (int i = 0; i < kCount; ++i) x[i] = hn::Mul(y[i], power[i]);
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

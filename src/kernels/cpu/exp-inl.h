// The exponential that softmax needs.
#if defined(FULMEN_CPU_EXP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_EXP_INL_H
#undef FULMEN_CPU_EXP_INL_H
#else
#define FULMEN_CPU_EXP_INL_H
#endif

#include <numbers>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// 2^x on [-0.5, 0.5]: the minimax polynomial among those that give exactly 1 at 0.
HWY_INLINE Floats exp2_of_fraction(Floats x) {
  Floats y = hn::MulAdd(splat(0.0013264727F), x, splat(0.009671513F));
  y = hn::MulAdd(y, x, splat(0.055507336F));
  y = hn::MulAdd(y, x, splat(0.24022242F));
  y = hn::MulAdd(y, x, splat(0.693147F));
  return hn::MulAdd(y, x, splat(1.0F));
}

/// e^x for x <= 0, as 2^n 2^f with n whole. NaN stays NaN. Results near or below the smallest
/// normal float are exactly 0, so none is denormal.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
  const Floats shift = splat(0x1.8p23F + 127.0F);
  const Floats log2e = splat(std::numbers::log2e_v<float>);
  const Floats shifted = hn::MulAdd(x, log2e, shift);
  const Floats fraction = hn::MulAdd(x, log2e, hn::Sub(shift, shifted));
  const Floats power = from_bits(hn::ShiftLeft<23>(bits_of(shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87.0F)), hn::Mul(exp2_of_fraction(fraction), power));
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

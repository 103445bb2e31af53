// What follows a matrix product: scales, bias and activations, on padded fp32 rows.
#if defined(FULMEN_CPU_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_EPILOGUE_INL_H
#undef FULMEN_CPU_EPILOGUE_INL_H
#else
#define FULMEN_CPU_EPILOGUE_INL_H
#endif

#include <array>
#include <numbers>

#include "kernels/cpu/simd/exp-inl.h"
#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

inline void multiply_add(float factor, const float* x, const float* scales, const float* addend,
                         int size, float* to) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats scale =
        scales == nullptr ? splat(factor) : hn::Mul(splat(factor), load(scales + i));
    const Floats added = addend == nullptr ? splat(0.0F) : load(addend + i);
    store(hn::MulAdd(load(x + i), scale, added), to + i);
  }
}

HWY_INLINE Floats exp_of_nonpositive(Floats x) {
  Vectors<1> vectors{x};
  exp_nonpositive(vectors);
  return vectors[0];
}

/// x / (1 + e^-z), from an exponential that can't overflow.
HWY_INLINE Floats times_sigmoid(Floats x, Floats z) {
  const Floats small = exp_of_nonpositive(hn::Neg(hn::Abs(z)));
  const Floats above = hn::IfThenElse(hn::Lt(z, splat(0.0F)), hn::Mul(x, small), x);
  return hn::Div(above, hn::Add(splat(1.0F), small));
}

/// (1 + tanh u) / 2 is the sigmoid of 2u.
HWY_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kTwiceSlope =
      2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  const Floats slope =
      hn::MulAdd(hn::Mul(x, x), splat(0.044715F * kTwiceSlope), splat(kTwiceSlope));
  return times_sigmoid(x, hn::Mul(x, slope));
}

/// erfc(z) = t p(t) e^(-z^2) within 1.5e-7, for z >= 0 and t = 1 / (1 + kErfcSlope z):
/// formula 7.1.26 of Abramowitz and Stegun. The highest power is first.
inline constexpr float kErfcSlope = 0.3275911F;
inline constexpr std::array kErfcPolynomial{1.061405429F, -1.453152027F, 1.421413741F,
                                            -0.284496736F, 0.254829592F};

HWY_INLINE Floats gelu(Floats x) {
  const Floats z = hn::Mul(hn::Abs(x), splat(1 / std::numbers::sqrt2_v<float>));
  const Floats t = hn::Div(splat(1.0F), hn::MulAdd(z, splat(kErfcSlope), splat(1.0F)));
  Floats polynomial = splat(0.0F);
  for (const float term : kErfcPolynomial) polynomial = hn::MulAdd(polynomial, t, splat(term / 2));
  const Floats tail = hn::Mul(hn::Mul(polynomial, t), exp_of_nonpositive(hn::Neg(hn::Mul(z, z))));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, splat(0.0F)), tail, hn::Sub(splat(1.0F), tail)));
}

inline void activate(Activation activation, float* x, const float* up, int size) {
  for (int i = 0; i < size; i += kLanes) {
    Floats value = load(x + i);
    if (activation == Activation::kGelu) {
      value = gelu(value);
    } else if (activation == Activation::kGeluTanh || activation == Activation::kGeglu) {
      value = gelu_tanh(value);
    } else {
      value = times_sigmoid(value, value);
    }
    store(is_gated(activation) ? hn::Mul(value, load(up + i)) : value, x + i);
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// The arithmetic of the epilogue. Every rounding is spelled out, so that all the kernels turn an
// accumulator into the same bits.
#pragma once

#include "kernels/cuda/device/elements.cuh"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cuda {

FULMEN_DEVICE float row_scale(const GemmParams& params, int batch, int row) {
  return params.has_k_scales() ? params.alpha
                               : __fmul_rn(params.alpha, params.a_scale.at(batch, row, 0));
}

struct ScaleBias {
  float scale, bias;

  FULMEN_DEVICE static ScaleBias of(const GemmParams& params, int batch, int column) {
    const Matrix& bias = params.bias;
    // Adding -0 changes no number, not even a zero's sign.
    return {params.has_k_scales() ? 1.0F : params.b_scale.at(batch, column, 0),
            bias.data ? load_float(bias.data, bias.dtype, bias.offset(batch, 0, column)) : -0.0F};
  }

  FULMEN_DEVICE float apply(float sum, float row) const {
    return fmaf(__fmul_rn(sum, row), scale, bias);
  }
};

/// x / (1 + 2^exponent)
FULMEN_DEVICE float gated(float x, float exponent) {
  return __fmul_rn(x, fast_reciprocal(__fadd_rn(1.0F, fast_exp2(exponent))));
}

FULMEN_DEVICE float silu(float x) { return gated(x, __fmul_rn(x, -kLog2E)); }

/// (1 + tanh u) / 2 is the sigmoid of 2u.
FULMEN_DEVICE float gelu_tanh(float x) {
  constexpr float kSlope = -1.5957691216057308F * kLog2E;
  return gated(x, __fmul_rn(x, fmaf(__fmul_rn(x, x), 0.044715F * kSlope, kSlope)));
}

FULMEN_DEVICE float gelu(float x) {
  return __fmul_rn(x, fmaf(erff(__fmul_rn(x, 0.7071067811865476F)), 0.5F, 0.5F));
}

/// When gated, x is the gate.
template <int kCount>
FULMEN_DEVICE void activate(Activation activation, float (&x)[kCount]) {
  if (activation == Activation::kGelu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = gelu(x[i]);
  } else if (activation == Activation::kGeluTanh || activation == Activation::kGeglu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = gelu_tanh(x[i]);
  } else if (activation != Activation::kNone) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = silu(x[i]);
  }
}

/// Finishes and stores those of kCount neighbouring elements of a row that exist. `ups` counts only
/// when gated. Sum is float or int.
template <typename Sum, int kCount>
FULMEN_DEVICE void finish_elements(const GemmParams& params, int batch, int row, int first,
                                   const Sum (&sums)[kCount], const Sum (&ups)[kCount]) {
  const int count = params.out_columns() - first;
  if (row >= params.m || count <= 0) return;
  const Matrix& out = params.out;
  const Matrix& c = params.c;
  if (std::is_integral_v<Sum> && out.dtype == DType::kInt32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) static_cast<Sum*>(out.data)[out.offset(batch, row, first + i)] = sums[i];
    }
    return;
  }

  const float factor = row_scale(params, batch, row);
  const auto column = [&](int i) { return first + min(i, count - 1); };
  float x[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    x[i] = ScaleBias::of(params, batch, column(i)).apply(static_cast<float>(sums[i]), factor);
  }
  activate(params.activation, x);
  if (params.is_gated()) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const ScaleBias up = ScaleBias::of(params, batch, params.n / 2 + column(i));
      x[i] = __fmul_rn(x[i], up.apply(static_cast<float>(ups[i]), factor));
    }
  }
  if (c.data != nullptr) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = fmaf(params.beta, load_float(c.data, c.dtype, c.offset(batch, row, column(i))), x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) store_float(out.data, out.dtype, out.offset(batch, row, first + i), x[i]);
  }
}

}  // namespace fulmen::kernels::cuda

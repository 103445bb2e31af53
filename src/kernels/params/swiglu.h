// SwiGLU apart from its GEMM, for training experts: the backward pass needs the sums before it.
#pragma once

#include <cmath>

#include "kernels/params/gemm.h"

namespace fulmen::kernels {

/// With `dout`, it is the backward pass of rows that a weight each multiplies afterwards.
struct SwigluParams {
  int rows = 0;
  int columns = 0;
  Gate gate;
  Matrix sums;  ///< [rows, 2 columns], the gates first.
  Matrix out;   ///< [rows, columns]. In the backward pass, times the row's weight.
  Matrix dout;  ///< The gradient of that weighted `out`.
  Matrix dsums;
  const float* weights = nullptr;
  float* dweights = nullptr;

  [[nodiscard]] FULMEN_HOST_DEVICE bool is_backward() const { return weights != nullptr; }
};

/// SwiGLU of one pair, and its derivatives. As in torch, a clamp passes a gradient at its limit.
struct SwigluPoint {
  float value, by_gate, by_up;

  static FULMEN_HOST_DEVICE SwigluPoint at(const Gate& gate, float g, float u) {
    const float opened = gate.gate_of(g);
    const float up = gate.up_of(u);
#ifdef __CUDA_ARCH__
    const float sigmoid = __fdividef(1, 1 + expf(-opened));
#else
    const float sigmoid = 1 / (1 + expf(-opened));
#endif
    const float silu = opened * sigmoid;
    const bool clamps = gate.limit > 0;
    return {silu * up,
            clamps && g > gate.limit ? 0 : gate.slope * (sigmoid + silu * (1 - sigmoid)) * up,
            clamps && fabsf(u) > gate.limit ? 0 : silu * gate.inverse_slope};
  }
};

}  // namespace fulmen::kernels

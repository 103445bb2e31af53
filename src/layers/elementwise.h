// Sums and products of activations, [T, C], in place.
#pragma once

#include "layers/linear.h"
#include "ops/layers/layers.h"

namespace fulmen::layers {

using kernels::GateFunction;

inline void add(const Pass& pass, const TensorView& addend, const TensorView& to) {
  pass.launch(
      [&](const Context& context) { ops::scale_rows(to, to, {.addend = addend}, context); });
}

inline void multiply(const Pass& pass, const TensorView& x, const TensorView& gates) {
  pass.launch([&](const Context& context) { ops::scale_rows(x, x, {.gates = gates}, context); });
}

/// Turns `heads`, [T, H, D], into the input of `next`: normalised if `norm` has a weight, and
/// gated.
inline Input gate_heads(Pass& pass, const TensorView& heads, const ops::Norm& norm,
                        const TensorView& gates, GateFunction function, const Linear& next) {
  Input input{merge_last(heads)};
  if (next.takes_fp8(pass)) input.fp8 = pass.fp8_rows(gates.shape[1]);
  pass.launch([&](const Context& context) {
    ops::gate_heads(heads, norm, gates, function, input.fp8, context);
  });
  return input;
}

}  // namespace fulmen::layers

// Sums and products of activations, [T, C], in place.
#pragma once

#include "layers/pass.h"
#include "ops/layers/layers.h"

namespace fulmen::layers {

using kernels::GateFunction;

inline void add(const Pass& pass, const TensorView& addend, const TensorView& to) {
  pass.launch(
      [&](const Context& context) { ops::scale_rows(to, to, {.addend = addend}, context); });
}

inline void multiply(const Pass& pass, const TensorView& x, const TensorView& gates,
                     GateFunction function = GateFunction::kIdentity) {
  pass.launch([&](const Context& context) {
    ops::scale_rows(x, x, {.gates = gates, .gate_function = function}, context);
  });
}

}  // namespace fulmen::layers

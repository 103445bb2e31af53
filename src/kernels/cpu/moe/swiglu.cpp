#include "kernels/cpu/moe/swiglu.h"

#include "kernels/cpu/matrix.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {

void swiglu(const SwigluParams& params, int threads) {
  const Isa& isa = current_isa();
  const Range gates{0, params.columns};
  const Range ups{params.columns, 2 * params.columns};
  for_each_vector({1, params.rows, 1, params.columns}, threads, [&](int, int row, int) {
    // Each holds an input, and then the result of the same shape.
    const Tile vectors = Scratch().tile(3, params.columns);
    float* gate = vectors.row(0);
    float* up = vectors.row(1);
    float* out = vectors.row(2);
    isa.load(elements_at(params.sums, 0, row, gates), gate);
    isa.load(elements_at(params.sums, 0, row, ups), up);
    if (!params.is_backward()) {
      for (int i = 0; i < params.columns; ++i) {
        gate[i] = params.gate.gate_of(gate[i]);
        up[i] = params.gate.up_of(up[i]);
      }
      isa.activate(Activation::kSwiglu, gate, up, params.columns);
      return isa.store(gate, 1, elements_at(params.out, 0, row, gates));
    }
    isa.load(elements_at(params.dout, 0, row, gates), out);
    double dweight = 0;
    for (int i = 0; i < params.columns; ++i) {
      const SwigluPoint point = SwigluPoint::at(params.gate, gate[i], up[i]);
      dweight += out[i] * point.value;
      gate[i] = out[i] * point.by_gate;
      up[i] = out[i] * point.by_up;
      out[i] = point.value;
    }
    const float weight = params.weights[row];
    isa.store(out, weight, elements_at(params.out, 0, row, gates));
    isa.store(gate, weight, elements_at(params.dsums, 0, row, gates));
    isa.store(up, weight, elements_at(params.dsums, 0, row, ups));
    params.dweights[row] = static_cast<float>(dweight);
  });
}

}  // namespace fulmen::kernels::cpu

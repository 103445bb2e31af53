// Elements of tensors of any float dtype and any strides.
#pragma once

#include "kernels/cuda/device/elements.cuh"
#include "kernels/params/linear_attention.h"

namespace fulmen::kernels::cuda {

/// One branch for many loads, which can then all be in flight together.
template <typename Visit>
FULMEN_DEVICE void with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) {
    visit.template operator()<float>();
  } else if (dtype == DType::kFloat16) {
    visit.template operator()<__half>();
  } else {
    visit.template operator()<__nv_bfloat16>();
  }
}

/// One head of one token.
struct Token {
  int batch, row, head;

  [[nodiscard]] FULMEN_DEVICE float load(const HeadTensor& tensor, int dim = 0) const {
    return load_float(tensor.data, tensor.dtype, index(tensor, dim));
  }
  FULMEN_DEVICE void store(const HeadTensor& tensor, int dim, float value) const {
    store_float(tensor.data, tensor.dtype, index(tensor, dim), value);
  }
  [[nodiscard]] FULMEN_DEVICE DeltaGate gate(const DeltaProblem& problem) const {
    return problem.gate(load(problem.inputs.g), load(problem.inputs.beta), head);
  }
  [[nodiscard]] FULMEN_DEVICE std::int64_t index(const HeadTensor& tensor, int dim) const {
    return tensor.offset(batch, row, head) + dim * tensor.dim_stride;
  }
};

}  // namespace fulmen::kernels::cuda

// A weight whose columns are stored in an order of their own (Weight::order) multiplies a copy of
// the rows that has that order too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/params/gemm.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {

struct InputOrder {
  kernels::Matrix columns = {};  ///< int32 [groups, k]
  int stored_k = 0;

  [[nodiscard]] bool is_given() const { return columns.dtype == DType::kInt32; }

  /// Of the copy, rounded up so that what follows in the workspace is aligned.
  [[nodiscard]] std::size_t bytes(const kernels::GemmParams& params) const {
    const std::int64_t count = std::int64_t{params.batch} * params.m * stored_k;
    return kernels::round_up<std::size_t>(count * size_of(params.a.dtype), kWorkspaceAlignment);
  }

  /// The GEMM on a copy at `memory`.
  [[nodiscard]] kernels::GemmParams applied_to(kernels::GemmParams params, void* memory) const {
    if (!is_given()) return params;
    const std::int64_t matrix = params.batch > 1 ? std::int64_t{params.m} * stored_k : 0;
    params.a = {memory, matrix, stored_k, 1, params.a.dtype};
    params.k = stored_k;
    params.sources = {};
    return params;
  }
};

}  // namespace fulmen::ops

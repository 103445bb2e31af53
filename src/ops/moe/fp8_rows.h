// Rounds the rows of a grouped GEMM to FP8, each with a scale, so that an FP8 weight can go to the
// FP8 tensor cores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "fulmen/weight.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/run.h"

namespace fulmen::ops {

class Fp8Rows {
 public:
  static std::size_t bytes(std::int64_t rows, std::int64_t k) { return rows * (k + 4); }

  /// `memory` is aligned, and serves one GEMM after another.
  Fp8Rows(const GemmCall& call, std::byte* memory) : call_(call), memory_(memory) {}

  /// Queues the rounding, which gathers too where that is needed, and gives its result to `params`.
  /// It leaves alone a GEMM whose weight is not FP8 in rows of whole chunks. `given` is `a` already
  /// rounded.
  void apply(kernels::GemmParams& params, const std::optional<Weight>& given = {}) const {
    if (params.b.dtype != DType::kFloat8E4M3 || params.k == 0 || params.k % 16 != 0) return;
    const kernels::GemmParams copied = on_copy(params, params.m);
    if (call_.gpu() != nullptr && call_.plan(copied).kernel == GemmKernel::kGemv) return;
    if (call_.gpu() != nullptr && params.sources.data != nullptr) {
      kernels::GemmParams direct = on_copy(params, params.tokens);
      direct.sources = params.sources;
      const bool is_given = given && given->scales;
      if (is_given)
        direct = on_rows(direct, matrix_of(given->values), given->scales->data,
                         given->scales->strides[0]);
      if (call_.plan(direct).kernel == GemmKernel::kTinyM) {
        if (!is_given) round(params.a, {}, params.tokens, direct);
        params = direct;
        return;
      }
    }
    round(params.a, params.sources, params.m, copied);
    params = copied;
  }

 private:
  static kernels::GemmParams on_rows(kernels::GemmParams params, const kernels::Matrix& rows,
                                     const void* scales, std::int64_t stride = 1) {
    params.a = rows;
    params.a_scale = {.values = static_cast<const float*>(scales), .row_stride = stride};
    return params;
  }

  [[nodiscard]] kernels::GemmParams on_copy(kernels::GemmParams params, std::int64_t rows) const {
    params.sources = {};
    return on_rows(params, {memory_, 0, params.k, 1, DType::kFloat8E4M3},
                   memory_ + rows * params.k);
  }

  void round(const kernels::Matrix& from, kernels::IndexList sources, int rows,
             const kernels::GemmParams& to) const {
    call_.quantize({.rows = rows,
                    .columns = to.k,
                    .source = from,
                    .target = to.a,
                    .scales = reinterpret_cast<float*>(memory_ + std::int64_t{rows} * to.k),
                    .sources = sources});
  }

  const GemmCall& call_;
  std::byte* memory_;
};

}  // namespace fulmen::ops

#include "ops/layers/spread.h"

#include "kernels/cuda/layers/spread.h"
#include "ops/attention/problem.h"
#include "ops/backend_choice.h"
#include "ops/gemm/problem.h"
#include "ops/gpu_call.h"
#include "runtime/build.h"

namespace fulmen::ops {

void spread_logits(const TensorView& logits, const TensorView& columns, const TensorView& out,
                   const Context& context) {
  const Argument source{"logits", logits};
  const Argument target{"out", out};
  const Checks check("spread_logits", source);
  check.input(source);
  check.dtype(source, DType::kFloat32);
  check.rank(source, 2, "[R, N]");
  const kernels::IndexList list = index_list(check, {"columns", columns}, "[V]");
  check.output(target);
  check.dtype(target, DType::kFloat32);
  check.shape(target, {logits.shape[0], columns.shape[0]}, "the rows of logits, and columns");
  if (is_empty(out)) return;

  const kernels::SpreadParams params{.rows = static_cast<int>(out.shape[0]),
                                     .known = static_cast<int>(logits.shape[1]),
                                     .tokens = static_cast<int>(out.shape[1]),
                                     .logits = matrix_of(logits),
                                     .columns = list,
                                     .out = matrix_of(out)};
  if (!runs_on_gpu(check)) {
    for (int row = 0; row < params.rows; ++row) {
      for (int token = 0; token < params.tokens; ++token) params.write(row, token);
    }
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::spread_logits(params, GpuCall(check, context).launch());
  }
}

}  // namespace fulmen::ops

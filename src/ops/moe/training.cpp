#include "ops/moe/training.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/moe/swiglu.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/cuda/moe/swiglu.h"
#include "ops/environment.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/run.h"
#include "runtime/build.h"

namespace fulmen::ops {
namespace {

enum class Use : std::uint8_t { kRead, kWritten };

kernels::Matrix floats(const Checks& check, Argument tensor, Use use, std::int64_t rows,
                       std::int64_t columns) {
  use == Use::kRead ? check.input(tensor) : check.output(tensor);
  check.floating(tensor);
  check.shape(tensor, {rows, columns}, "that of the other arguments");
  return matrix_of(tensor.view);
}

/// Returns the data of a contiguous tensor.
void* list(const Checks& check, Argument tensor, DType dtype,
           std::initializer_list<std::int64_t> shape) {
  check.input(tensor);
  check.dtype(tensor, dtype);
  check.shape(tensor, shape, "one for each row");
  const TensorView& view = tensor.view;
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0 && !is_empty(view); stride *= view.shape[axis--]) {
    if (view.shape[axis] > 1 && view.strides[axis] != stride) {
      check.bad_value(tensor.name, " has gaps; expected a contiguous tensor");
    }
  }
  return view.data;
}

}  // namespace

void swiglu(const TensorView& sums, const TensorView& out,
            const std::optional<SwigluBackward>& backward, const ExpertsOptions& options,
            const Context& context) {
  const Checks check("swiglu", {"sums", sums});
  const std::int64_t rows = out.shape[0];
  const std::int64_t columns = out.shape[1];
  kernels::SwigluParams params;
  params.out = floats(check, {"out", out}, Use::kWritten, rows, columns);
  params.sums = floats(check, {"sums", sums}, Use::kRead, rows, 2 * columns);
  params.rows = static_cast<int>(rows);
  params.columns = static_cast<int>(columns);
  params.gate = {options.gate_slope, options.swiglu_limit.value_or(0), options.up_offset};
  if (backward) {
    params.dout = floats(check, {"dout", backward->dout}, Use::kRead, rows, columns);
    params.dsums = floats(check, {"dsums", backward->dsums}, Use::kWritten, rows, 2 * columns);
    params.weights =
        static_cast<float*>(list(check, {"weights", backward->weights}, DType::kFloat32, {rows}));
    params.dweights =
        static_cast<float*>(list(check, {"dweights", backward->dweights}, DType::kFloat32, {rows}));
  }
  const GemmCall call(check, options.backend, context);
  if (rows == 0) return;
  if (call.gpu() == nullptr) {
    kernels::cpu::swiglu(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::swiglu(params, call.gpu()->launch());
  }
}

void combine_experts(const TensorView& results, const TensorView& rows, const TensorView& weights,
                     const TensorView& out, Backend backend, const Context& context) {
  const Checks check("combine_experts", {"results", results});
  const std::int64_t tokens = rows.shape[0];
  const std::int64_t top_k = rows.shape[1];
  kernels::CombineParams params;
  params.routing.rows =
      static_cast<std::int32_t*>(list(check, {"rows", rows}, DType::kInt32, {tokens, top_k}));
  params.routing.weights =
      static_cast<float*>(list(check, {"weights", weights}, DType::kFloat32, {tokens, top_k}));
  params.routing.tokens = static_cast<int>(tokens);
  params.routing.top_k = static_cast<int>(top_k);
  params.out = floats(check, {"out", out}, Use::kWritten, tokens, out.shape[1]);
  params.results = floats(check, {"results", results}, Use::kRead, tokens * top_k, out.shape[1]);
  params.columns = static_cast<int>(out.shape[1]);
  const GemmCall call(check, backend, context);
  if (is_empty(out)) return;
  if (call.gpu() == nullptr) {
    kernels::cpu::combine(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::combine(params, call.gpu()->launch());
  }
}

}  // namespace fulmen::ops

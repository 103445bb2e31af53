// GEMMs: check the arguments, choose a backend, launch.
#include "fulmen/gemm.h"

#include <cstddef>
#include <utility>

#include "kernels/cpu/cpu.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gemm/gpu.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/weight_problem.h"
#include "runtime/build.h"

namespace fulmen {
namespace {

using ops::Checks;

void run(const Checks& check, kernels::GemmParams params, ops::RightOperand right, Backend option,
         const Context& context) {
  const Backend backend =
      ops::require_backend(check, {check.device(), option, ops::backend_variable()});
  if (params.batch == 0 || params.m == 0 || params.n == 0) return;
  ops::fold_batch_into_rows(params);

  if (backend == Backend::kCpu) {
    kernels::cpu::gemm(params, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    ops::run_on_gpu(check, backend, params, right, context);
  }
}

void run_4_bits(const Checks& check, kernels::WeightGemmParams params, Backend option,
                const Context& context) {
  const ops::OptionalGpuCall call(check, option, context);
  if (params.batch == 0) return;
  ops::fold_batch_into_rows(params);
  for (int left = std::exchange(params.batch, 1); left > 0; --left) {
    ops::run_weight_gemm(check, params, call, context);
    for (kernels::Matrix* rows : {&params.a, &params.c, &params.out}) {
      rows->data = static_cast<std::byte*>(rows->data) + rows->batch_stride * size_of(rows->dtype);
    }
  }
}

}  // namespace

Activation activation_named(std::string_view name) {
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "silu") return Activation::kSilu;
  if (name == "swiglu") return Activation::kSwiglu;
  throw Error(
      Error::Kind::kValue,
      concat("activation is \"", name, R"("; expected "gelu", "gelu_tanh", "silu" or "swiglu")"));
}

void gemm(const TensorView& a, const TensorView& b, const TensorView& out,
          const GemmOptions& options, const Context& context) {
  const Checks check("gemm", {"a", a});
  run(check, ops::gemm_params(check, a, b, out, options), ops::RightOperand::kMayBeCopied,
      options.backend, context);
}

void linear(const TensorView& x, const Weight& weight, const TensorView& out,
            const LinearOptions& options, const Context& context) {
  const Checks check("linear", {"x", x});
  const ops::CheckedWeight checked(check, "weight", weight, 2);
  kernels::WeightGemmParams params{
      ops::linear_params(check, {"x", x}, checked.elements(), out, options)};
  checked.fill_in(params);
  if (weight.block_scales) return run_4_bits(check, params, options.backend, context);
  run(check, params, ops::RightOperand::kWeight, options.backend, context);
}

}  // namespace fulmen

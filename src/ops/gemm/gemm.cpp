// GEMMs: check the arguments, choose a backend, launch.
#include "fulmen/gemm.h"

#include "ops/gemm/checked_weight.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/run.h"

namespace fulmen {

using ops::Checks;

Activation activation_named(std::string_view name) {
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "silu") return Activation::kSilu;
  if (name == "swiglu") return Activation::kSwiglu;
  if (name == "geglu") return Activation::kGeglu;
  throw Error(Error::Kind::kValue,
              concat("activation is \"", name,
                     R"("; expected "gelu", "gelu_tanh", "silu", "swiglu" or "geglu")"));
}

void gemm(const TensorView& a, const TensorView& b, const TensorView& out,
          const GemmOptions& options, const Context& context) {
  const Checks check("gemm", {"a", a});
  kernels::GemmParams params = ops::gemm_params(check, a, b, out, options);
  ops::fold_batch_into_rows(params);
  ops::GemmCall(check, options.backend, context).run(params, ops::RightOperand::kMayBeCopied);
}

void linear(const TensorView& x, const Weight& weight, const TensorView& out,
            const LinearOptions& options, const Context& context) {
  const Checks check("linear", {"x", x});
  const ops::CheckedWeight checked(check, "weight", weight, 2);
  kernels::GemmParams params =
      ops::linear_params(check, {"x", x}, checked.elements(), out, options);
  checked.fill_in(params);
  ops::fold_batch_into_rows(params);
  const ops::GemmCall call(check, options.backend, context);
  call.run_weight(params, checked.order());
}

}  // namespace fulmen

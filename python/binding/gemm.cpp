#include "gemm.h"

#include "call.h"
#include "fulmen/gemm.h"

namespace fulmen::python {
namespace {

constexpr const char* kFactorTypes = "float16, bfloat16, float32, float8_e4m3fn or int8";

Activation read_activation(const Call& call, nb::handle name) {
  if (name.is_none()) return Activation::kNone;
  try {
    return activation_named(nb::cast<const char*>(name));
  } catch (const Error& error) {
    call.refuse(error.kind(), error.what());
  }
}

GemmScale read_scale(const Call& call, const char* name, nb::handle tensor, nb::handle number) {
  if (!tensor.is_none()) return call.tensor(name, tensor, Call::kFloat32);
  if (const auto value = Call::optional_float(number)) return *value;
  return {};
}

/// The options that gemm and linear share.
template <typename Options>
Options read_options(const Call& call, nb::handle bias, nb::handle activation, bool allow_tf32,
                     bool batch_invariant, nb::handle backend) {
  Options options;
  options.bias = call.optional_tensor("bias", bias, Call::kFloats);
  options.activation = read_activation(call, activation);
  options.allow_tf32 = allow_tf32;
  options.batch_invariant = batch_invariant;
  options.backend = call.backend(backend);
  return options;
}

void run_gemm(nb::handle a, nb::handle b, nb::handle out, nb::handle bias, nb::handle c,
              nb::handle a_scales, nb::handle b_scales, nb::handle a_scale, nb::handle b_scale,
              double alpha, double beta, nb::handle activation, bool allow_tf32,
              bool batch_invariant, nb::handle backend) {
  const Call call("gemm");
  const TensorView a_view = call.tensor("a", a, kFactorTypes);
  const TensorView b_view = call.tensor("b", b, kFactorTypes);
  const TensorView out_view = call.tensor("out", out);
  auto options =
      read_options<GemmOptions>(call, bias, activation, allow_tf32, batch_invariant, backend);
  options.c = call.optional_tensor("c", c, Call::kFloats);
  options.a_scale = read_scale(call, "a_scale", a_scales, a_scale);
  options.b_scale = read_scale(call, "b_scale", b_scales, b_scale);
  options.alpha = static_cast<float>(alpha);
  options.beta = static_cast<float>(beta);
  Call::run(a_view.device,
            [&](const Context& context) { gemm(a_view, b_view, out_view, options, context); });
}

void run_linear(nb::handle x, nb::handle weight, nb::handle out, nb::handle bias,
                nb::handle residual, nb::handle weight_scale, nb::handle activation,
                bool allow_tf32, bool batch_invariant, nb::handle backend) {
  const Call call("linear");
  const TensorView x_view = call.tensor("x", x);
  const TensorView weight_view = call.tensor("weight", weight, kFactorTypes);
  const TensorView out_view = call.tensor("out", out);
  auto options =
      read_options<LinearOptions>(call, bias, activation, allow_tf32, batch_invariant, backend);
  options.residual = call.optional_tensor("residual", residual, Call::kFloats);
  options.weight_scale = call.optional_tensor("weight_scale", weight_scale, Call::kFloat32);
  Call::run(x_view.device, [&](const Context& context) {
    linear(x_view, weight_view, out_view, options, context);
  });
}

void run_quantize(nb::handle weight, nb::handle values, nb::handle scales) {
  const Call call("quantize");
  const TensorView weight_view = call.tensor("weight", weight);
  const TensorView values_view = call.tensor("values", values, "float8_e4m3fn or int8");
  const TensorView scales_view = call.tensor("scales", scales, Call::kFloat32);
  Call::run(weight_view.device, [&](const Context& context) {
    quantize(weight_view, values_view, scales_view, context);
  });
}

}  // namespace

void define_gemm_functions(nb::module_& module) {
  using namespace nb::literals;
  module.def("gemm", &run_gemm, "a"_a, "b"_a, "out"_a, "bias"_a.none(), "c"_a.none(),
             "a_scales"_a.none(), "b_scales"_a.none(), "a_scale"_a.none(), "b_scale"_a.none(),
             "alpha"_a, "beta"_a, "activation"_a.none(), "allow_tf32"_a, "batch_invariant"_a,
             "backend"_a.none());
  module.def("linear", &run_linear, "x"_a, "weight"_a, "out"_a, "bias"_a.none(),
             "residual"_a.none(), "weight_scale"_a.none(), "activation"_a.none(), "allow_tf32"_a,
             "batch_invariant"_a, "backend"_a.none());
  module.def("quantize", &run_quantize, "weight"_a, "values"_a, "scales"_a);
}

}  // namespace fulmen::python

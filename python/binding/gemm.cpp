#include "gemm.h"

#include "call.h"
#include "fulmen/experts.h"
#include "fulmen/gemm.h"
#include "ops/moe/training.h"

namespace fulmen::python {
namespace {

constexpr const char* kOperandTypes = "float16, bfloat16, float32, float8_e4m3fn or int8";

Weight read_weight(Call& call, std::string_view values, std::string_view scales,
                   std::string_view block_scales) {
  return {call.tensor(values, kOperandTypes), call.optional_tensor(scales, Call::kFloat32),
          call.optional_tensor(block_scales, "uint8, float8_e4m3fn or int32")};
}

/// What every product has.
template <typename Options>
Options read_common_options(Call& call) {
  Options options;
  call.read("batch_invariant", options.batch_invariant);
  call.read("backend", options.backend);
  return options;
}

/// What those with an epilogue have.
template <typename Options>
Options read_epilogue_options(Call& call) {
  auto options = read_common_options<Options>(call);
  call.read("bias", options.bias);
  call.read("activation", options.activation);
  call.skip("out_dtype");
  return options;
}

void bind_gemm(Call& call) {
  const TensorView a = call.tensor("a", kOperandTypes);
  const TensorView b = call.tensor("b", kOperandTypes);
  const TensorView out = call.tensor("out");
  auto options = read_epilogue_options<GemmOptions>(call);
  call.read("c", options.c);
  call.read("alpha", options.alpha);
  call.read("beta", options.beta);
  call.read_tensor_or<float>("a_scale", options.a_scale, Call::kFloat32);
  call.read_tensor_or<float>("b_scale", options.b_scale, Call::kFloat32);
  call.read("allow_tf32", options.allow_tf32);
  call.run(a.device, [&](const Context& context) { gemm(a, b, out, options, context); });
}

void bind_linear(Call& call) {
  const TensorView x = call.tensor("x");
  const Weight weight = read_weight(call, "weight", "weight_scale", "block_scale");
  const TensorView out = call.tensor("out");
  auto options = read_epilogue_options<LinearOptions>(call);
  call.read("residual", options.residual);
  call.read("allow_tf32", options.allow_tf32);
  call.run(x.device, [&](const Context& context) { linear(x, weight, out, options, context); });
}

void bind_quantize(Call& call) {
  const TensorView weight = call.tensor("weight");
  Weight to = read_weight(call, "values", "scales", "block_scales");
  if (to.block_scales && to.block_scales->rank == 1) to.block_scales.reset();
  call.skip("format");
  call.skip("group_size");
  call.run(weight.device, [&](const Context& context) { quantize(weight, to, context); });
}

/// With scales, `b` is a weight, [E, N, K].
void bind_grouped_gemm(Call& call) {
  const TensorView a = call.tensor("a");
  const Weight b = read_weight(call, "b", "weight_scale", "block_scale");
  const TensorView ends = call.tensor("group_ends", Call::kInt32);
  const TensorView out = call.tensor("out");
  const auto options = read_epilogue_options<GroupedGemmOptions>(call);
  call.run(a.device, [&](const Context& context) {
    if (b.scales) return grouped_gemm(a, b, ends, out, options, context);
    grouped_gemm(a, b.values, ends, out, options, context);
  });
}

void bind_grouped_outer_product(Call& call) {
  const TensorView a = call.tensor("a");
  const TensorView b = call.tensor("b");
  const TensorView ends = call.tensor("group_ends", Call::kInt32);
  const TensorView out = call.tensor("out");
  Backend backend = Backend::kAuto;
  call.read("backend", backend);
  call.skip("out_dtype");
  call.run(a.device, [&](const Context& context) {
    grouped_outer_product(a, b, ends, out, backend, context);
  });
}

ExpertsOptions read_gate_options(Call& call) {
  auto options = read_common_options<ExpertsOptions>(call);
  call.read("gate_slope", options.gate_slope);
  call.read("up_offset", options.up_offset);
  call.read("swiglu_limit", options.swiglu_limit);
  return options;
}

void bind_swiglu(Call& call) {
  const TensorView sums = call.tensor("sums");
  const TensorView out = call.tensor("out");
  std::optional<ops::SwigluBackward> backward;
  if (const auto dout = call.optional_tensor("dout")) {
    backward = {*dout, call.tensor("weights"), call.tensor("dsums"), call.tensor("dweights")};
  }
  const ExpertsOptions options = read_gate_options(call);
  call.run(sums.device,
           [&](const Context& context) { ops::swiglu(sums, out, backward, options, context); });
}

void bind_combine_experts(Call& call) {
  const TensorView results = call.tensor("results");
  const TensorView rows = call.tensor("rows", Call::kInt32);
  const TensorView weights = call.tensor("weights", Call::kFloat32);
  const TensorView out = call.tensor("out");
  Backend backend = Backend::kAuto;
  call.read("backend", backend);
  call.run(results.device, [&](const Context& context) {
    ops::combine_experts(results, rows, weights, out, backend, context);
  });
}

void bind_mixture_of_experts(Call& call) {
  const TensorView x = call.tensor("x");
  const TensorView logits = call.tensor("router_logits");
  const Weight up = read_weight(call, "up", "up_scales", "up_block_scales");
  const Weight down = read_weight(call, "down", "down_scales", "down_block_scales");
  const TensorView out = call.tensor("out");
  ExpertsOptions options = read_gate_options(call);
  call.read("top_k", options.top_k);
  call.read("renormalize", options.renormalize);
  call.read("up_bias", options.up_bias);
  call.read("down_bias", options.down_bias);
  call.run(x.device, [&](const Context& context) {
    mixture_of_experts(x, logits, up, down, out, options, context);
  });
}

}  // namespace

void define_gemm_functions(nb::module_& module) {
  Call::define(module, "gemm", bind_gemm);
  Call::define(module, "linear", bind_linear);
  Call::define(module, "quantize", bind_quantize);
  Call::define(module, "grouped_gemm", bind_grouped_gemm);
  Call::define(module, "grouped_outer_product", bind_grouped_outer_product);
  Call::define(module, "swiglu", bind_swiglu);
  Call::define(module, "swiglu_backward", bind_swiglu);
  Call::define(module, "combine_experts", bind_combine_experts);
  Call::define(module, "mixture_of_experts", bind_mixture_of_experts);
}

}  // namespace fulmen::python

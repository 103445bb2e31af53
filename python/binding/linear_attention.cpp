#include "linear_attention.h"

#include "call.h"
#include "fulmen/linear_attention.h"

namespace fulmen::python {
namespace {

DeltaRuleInputs read_inputs(Call& call) {
  return {call.tensor("q"), call.tensor("k"), call.tensor("v"), call.tensor("g"),
          call.tensor("beta")};
}

DeltaRuleOptions read_options(Call& call) {
  DeltaRuleOptions options;
  call.read("scale", options.scale);
  call.read("normalize_qk", options.normalize_qk);
  call.read("cu_seqlens", options.cu_seqlens, Call::kInt32);
  call.read("batch_invariant", options.batch_invariant);
  call.read("backend", options.backend);
  call.skip("return_state");
  return options;
}

RecurrentStates read_states(Call& call, const char* dtypes) {
  return {call.optional_tensor("initial_state", dtypes), call.optional_tensor("state", dtypes),
          call.optional_tensor("initial_slots", Call::kInt32),
          call.optional_tensor("final_slots", Call::kInt32)};
}

void bind_gated_delta_rule(Call& call) {
  const DeltaRuleInputs inputs = read_inputs(call);
  const TensorView out = call.tensor("out");
  const RecurrentStates states = read_states(call, Call::kFloat32);
  DeltaRuleOptions options = read_options(call);
  if (const auto log_rate = call.optional_tensor("log_rate", Call::kFloat32)) {
    options.gates = {*log_rate, call.tensor("gate_bias", Call::kFloat32)};
  }
  call.run(inputs.q.device, [&](const Context& context) {
    gated_delta_rule(inputs, out, states, options, context);
  });
}

void bind_gated_delta_rule_backward(Call& call) {
  const DeltaRuleInputs inputs = read_inputs(call);
  const TensorView dout = call.tensor("dout");
  const DeltaRuleInputs gradients{call.tensor("dq"), call.tensor("dk"), call.tensor("dv"),
                                  call.tensor("dg"), call.tensor("dbeta")};
  const DeltaRuleBackwardStates states{call.optional_tensor("initial_state", Call::kFloat32),
                                       call.optional_tensor("dstate", Call::kFloat32),
                                       call.optional_tensor("dinitial_state", Call::kFloat32)};
  const DeltaRuleOptions options = read_options(call);
  call.run(inputs.q.device, [&](const Context& context) {
    gated_delta_rule_backward(inputs, dout, gradients, states, options, context);
  });
}

void bind_causal_conv_silu(Call& call) {
  const TensorView x = call.tensor("x");
  const TensorView weight = call.tensor("weight");
  const TensorView out = call.tensor("out");
  const RecurrentStates states = read_states(call, Call::kFloats);
  const auto cu_seqlens = call.optional_tensor("cu_seqlens", Call::kInt32);
  call.run(x.device, [&](const Context& context) {
    causal_conv_silu(x, weight, out, states, cu_seqlens, context);
  });
}

}  // namespace

void define_linear_attention_functions(nb::module_& module) {
  Call::define(module, "gated_delta_rule", &bind_gated_delta_rule);
  Call::define(module, "gated_delta_rule_backward", &bind_gated_delta_rule_backward);
  Call::define(module, "causal_conv_silu", &bind_causal_conv_silu);
}

}  // namespace fulmen::python

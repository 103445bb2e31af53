// The gated delta rule and its gradients. Both GPU backends run the same kernels.
#include <array>
#include <cmath>

#include "fulmen/linear_attention.h"
#include "kernels/cpu/linear_attention/linear_attention.h"
#include "kernels/cuda/linear_attention/chunked/chunked.h"
#include "kernels/cuda/linear_attention/linear_attention.h"
#include "ops/attention/head_layout.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gpu_call.h"
#include "ops/linear_attention/sequences.h"

namespace fulmen {
namespace {

using ops::Argument;
using ops::Checks;

/// Gives g or beta a dim of 1.
kernels::HeadTensor gate_tensor(TensorView view) {
  view.shape[view.rank++] = 1;
  return ops::head_tensor(view);
}

kernels::DeltaTensors delta_tensors(const DeltaRuleInputs& views) {
  return {ops::head_tensor(views.q), ops::head_tensor(views.k), ops::head_tensor(views.v),
          gate_tensor(views.g), gate_tensor(views.beta)};
}

void check_like(const Checks& check, Argument tensor, Argument like) {
  check.same_shape(tensor, like);
  check.same_dtype(tensor, like);
}

void check_output_like(const Checks& check, Argument tensor, Argument like) {
  check.output(tensor);
  check_like(check, tensor, like);
}

void check_inputs(const Checks& check, const DeltaRuleInputs& inputs, bool packed) {
  const Argument q{"q", inputs.q};
  const Argument k{"k", inputs.k};
  const Argument v{"v", inputs.v};
  const Argument g{"g", inputs.g};
  const Argument beta{"beta", inputs.beta};
  for (const Argument& tensor : {q, k, v, g, beta}) {
    check.input(tensor);
    check.floating(tensor);
  }
  const int rank = packed ? 3 : 4;
  check.rank(
      q, rank,
      packed ? "[T, Hk, D], with cu_seqlens" : "[B, S, Hk, D] (or [T, Hk, D], with cu_seqlens)");
  check.rank(v, rank, packed ? "[T, H, Dv]" : "[B, S, H, Dv]");
  check_like(check, k, q);
  check.same_dtype(v, q);
  ops::check_head_dim(check, q, kernels::kMaxDeltaKeyDim);
  ops::check_head_dim(check, v, kernels::kMaxDeltaValueDim);

  const kernels::HeadShape keys = ops::head_shape(inputs.q);
  const kernels::HeadShape values = ops::head_shape(inputs.v);
  if (values.batch != keys.batch || values.rows != keys.rows) {
    check.bad_value("v has shape ", ops::shape_of(inputs.v),
                    "; expected the tokens of q, which is ", ops::shape_of(inputs.q));
  }
  if (keys.heads == 0 || values.heads == 0 || values.heads % keys.heads != 0) {
    check.bad_value("v has ", values.heads, " heads; expected a positive multiple of q's ",
                    keys.heads);
  }
  if (packed) {
    check.shape(g, {values.rows, values.heads}, "which is [T, H]");
  } else {
    check.shape(g, {values.batch, values.rows, values.heads}, "which is [B, S, H]");
  }
  check.same_shape(beta, g);
}

const float* head_values(const Checks& check, Argument values, int heads) {
  check.input(values);
  check.dtype(values, DType::kFloat32);
  check.shape(values, {heads}, "which is [H]");
  if (heads > 1 && values.view.strides[0] != 1) {
    check.bad_value(values.name, " has a stride of ", values.view.strides[0], "; expected 1");
  }
  return static_cast<const float*>(values.view.data);
}

/// All but its initial states.
kernels::DeltaProblem problem_of(const Checks& check, const DeltaRuleInputs& inputs,
                                 const DeltaRuleOptions& options, const Context& context) {
  check_inputs(check, inputs, options.cu_seqlens.has_value());
  const kernels::HeadShape keys = ops::head_shape(inputs.q);
  const kernels::HeadShape values = ops::head_shape(inputs.v);
  kernels::DeltaProblem problem{
      .sequences = ops::sequences_of(check, inputs.q, options.cu_seqlens, context),
      .heads = values.heads,
      .key_heads = keys.heads,
      .key_dim = keys.head_dim,
      .value_dim = values.head_dim,
      .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(keys.head_dim))),
      .normalize_qk = options.normalize_qk,
      .batch_invariant = options.batch_invariant,
      .inputs = delta_tensors(inputs),
      .initial = {}};
  if (!std::isfinite(problem.scale)) {
    check.bad_value("scale is ", problem.scale, "; expected a finite number");
  }
  if (options.gates) {
    problem.log_rates = head_values(check, {"log_rate", options.gates->log_rate}, values.heads);
    problem.gate_biases = head_values(check, {"bias", options.gates->bias}, values.heads);
  }
  return problem;
}

/// The shape of a problem's states.
class States {
 public:
  explicit States(const kernels::DeltaProblem& problem)
      : sequences_(problem.sequences.count),
        shape_{problem.heads, problem.key_dim, problem.value_dim} {}

  [[nodiscard]] ops::StateModel model() const {
    return {sequences_, DType::kFloat32, shape_, "H, D, Dv"};
  }

 private:
  int sequences_;
  std::array<std::int64_t, 3> shape_;
};

bool runs_on_cpu(const Checks& check, Backend option) {
  return ops::require_backend(check, {check.device(), option, ops::backend_variable()}) ==
         Backend::kCpu;
}

}  // namespace

void gated_delta_rule(const DeltaRuleInputs& inputs, const TensorView& out,
                      const RecurrentStates& states, const DeltaRuleOptions& options,
                      const Context& context) {
  const Checks check("gated_delta_rule", {"q", inputs.q});
  kernels::DeltaForwardParams params;
  params.problem = problem_of(check, inputs, options, context);
  check_output_like(check, {"out", out}, {"v", inputs.v});
  params.out = ops::head_tensor(out);
  const States like(params.problem);
  params.problem.initial = ops::input_states(
      check, {"initial_state", states.initial, "initial_slots", states.initial_slots},
      like.model());
  params.final = ops::output_states(
      check, {"final_state", states.final, "final_slots", states.final_slots}, like.model());
  const bool on_cpu = runs_on_cpu(check, options.backend);
  if (params.problem.sequences.spans() == 0) return;

  if (on_cpu) {
    kernels::cpu::delta_rule_forward(params, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    ops::GpuCall call(check, context);
    params.workspace = call.workspace(kernels::cuda::delta_rule_workspace(params, call.launch()));
    kernels::cuda::delta_rule_forward(params, call.launch());
  }
}

std::size_t gated_delta_rule_workspace(std::int64_t tokens, std::int64_t sequences, int heads) {
  const std::int64_t chunks = tokens / kernels::cuda::kChunkRows + sequences;
  return static_cast<std::size_t>(chunks * heads) * sizeof(kernels::cuda::chunked::ScanTerms);
}

void gated_delta_rule_backward(const DeltaRuleInputs& inputs, const TensorView& dout,
                               const DeltaRuleInputs& gradients,
                               const DeltaRuleBackwardStates& states,
                               const DeltaRuleOptions& options, const Context& context) {
  const Checks check("gated_delta_rule_backward", {"q", inputs.q});
  if (options.gates) check.bad_value("gates are set; expected g and beta after their activations");
  kernels::DeltaBackwardParams params;
  params.problem = problem_of(check, inputs, options, context);
  check.input({"dout", dout});
  check_like(check, {"dout", dout}, {"v", inputs.v});
  params.dout = ops::head_tensor(dout);
  check_output_like(check, {"dq", gradients.q}, {"q", inputs.q});
  check_output_like(check, {"dk", gradients.k}, {"k", inputs.k});
  check_output_like(check, {"dv", gradients.v}, {"v", inputs.v});
  check_output_like(check, {"dg", gradients.g}, {"g", inputs.g});
  check_output_like(check, {"dbeta", gradients.beta}, {"beta", inputs.beta});
  params.gradients = delta_tensors(gradients);
  const States like(params.problem);
  params.problem.initial =
      ops::input_states(check, {"initial_state", states.initial}, like.model());
  params.dfinal = ops::input_states(check, {"dfinal_state", states.dfinal}, like.model());
  params.dinitial = ops::output_states(check, {"dinitial_state", states.dinitial}, like.model());
  const bool on_cpu = runs_on_cpu(check, options.backend);
  if (params.problem.sequences.spans() == 0) return;

  if (on_cpu) {
    kernels::cpu::delta_rule_backward(params, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    ops::GpuCall call(check, context);
    params.workspace = call.workspace(kernels::cuda::delta_rule_workspace(params, call.launch()));
    kernels::cuda::delta_rule_backward(params, call.launch());
  }
}

}  // namespace fulmen

// Attention and its gradients: check the arguments, choose a backend, launch.
#include "fulmen/attention.h"

#include "kernels/cpu/cpu.h"
#include "ops/attention/gpu.h"
#include "ops/attention/head_layout.h"
#include "ops/attention/problem.h"
#include "ops/attention/score_mod.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/offsets.h"
#include "runtime/build.h"

namespace fulmen {
namespace {

using kernels::AttentionProblem;
using kernels::HeadTensor;
using kernels::RowTensor;
using ops::Argument;
using ops::Checks;
using ops::result_like;

HeadTensor input_like(const Checks& check, Argument tensor, Argument like) {
  check.input(tensor);
  check.same_shape(tensor, like);
  check.same_dtype_or_float32(tensor, like);
  return ops::head_tensor(tensor.view);
}

Backend backend_for(const Checks& check, const TensorView& q, const AttentionOptions& options) {
  return ops::require_backend(check, {q.device, options.backend, ops::backend_variable()});
}

void check_cu_seqlens(const Checks& check, const AttentionProblem& problem,
                      const Context& context) {
  if (!problem.packed()) return;
  ops::check_offsets(check, {"cu_seqlens_q", problem.cu_seqlens_q, problem.batch, problem.q_rows},
                     context);
  ops::check_offsets(check, {"cu_seqlens_k", problem.cu_seqlens_k, problem.batch, problem.k_rows},
                     context);
}

}  // namespace

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const std::optional<TensorView>& lse, const AttentionOptions& options,
               const Context& context) {
  const Checks check("attention", {"q", q});
  const AttentionProblem problem = ops::attention_problem(check, q, k, v, options);
  const kernels::ScoreModParams mod_params =
      ops::attention_score_mod(check, problem, v, options, context);
  const ops::OutputModel model(q, mod_params.value_dim);
  const kernels::AttentionForwardParams params{
      .problem = problem,
      .q = ops::head_tensor(q),
      .k = ops::head_tensor(k),
      .v = ops::head_tensor(v),
      .out = result_like(check, {"out", out}, model.argument()),
      .lse = lse ? ops::output_lse(check, {"lse", *lse}, q) : RowTensor{}};
  const Backend backend = backend_for(check, q, options);
  check_cu_seqlens(check, params.problem, context);
  if (ops::is_empty(q)) return;

  if (backend == Backend::kCpu) {
    kernels::cpu::attention_forward(params, ops::cpu_threads(check, context), mod_params);
  } else if constexpr (runtime::kBuild.cuda) {
    ops::run_on_gpu(check, backend, params, mod_params, context);
  }
}

void attention_backward(const TensorView& dout, const std::optional<TensorView>& dlse,
                        const TensorView& q, const TensorView& k, const TensorView& v,
                        const AttentionResult& result, const AttentionGradients& gradients,
                        const AttentionOptions& options, const Context& context) {
  const Checks check("attention_backward", {"q", q});
  const AttentionProblem problem = ops::attention_problem(check, q, k, v, options);
  check.floating({"q", q});
  const kernels::ScoreModParams mod_params =
      ops::attention_score_mod(check, problem, v, options, context);
  const kernels::ScoreModGradients further = ops::score_mod_gradients(check, options, gradients);
  const ops::OutputModel model(q, mod_params.value_dim);
  kernels::AttentionBackwardParams params{
      .problem = problem,
      .q = ops::head_tensor(q),
      .k = ops::head_tensor(k),
      .v = ops::head_tensor(v),
      .out = input_like(check, {"out", result.out}, model.argument()),
      .dout = input_like(check, {"dout", dout}, model.argument()),
      .lse = ops::input_lse(check, {"lse", result.lse}, q),
      .dlse = dlse ? ops::input_lse(check, {"dlse", *dlse}, q) : RowTensor{},
      .dq = result_like(check, {"dq", gradients.dq}, {"q", q}),
      .dk = result_like(check, {"dk", gradients.dk}, {"k", k}),
      .dv = result_like(check, {"dv", gradients.dv}, {"v", v}),
      .deterministic = options.deterministic};
  const Backend backend = backend_for(check, q, options);
  check_cu_seqlens(check, params.problem, context);
  if (ops::is_empty(q) && ops::is_empty(k) && !further.dbias.present() &&
      !further.dsinks.present()) {
    return;
  }
  if (params.problem.heads == 0) {
    // dk and dv still need their zeros, and kernels know "no queries" only as "no rows".
    params.problem.heads = params.problem.kv_heads;
    params.problem.q_rows = 0;
  }

  if (backend == Backend::kCpu) {
    kernels::cpu::attention_backward(params, ops::cpu_threads(check, context), mod_params, further);
  } else if constexpr (runtime::kBuild.cuda) {
    ops::run_on_gpu(check, backend, params, mod_params, further, context);
  }
}

}  // namespace fulmen

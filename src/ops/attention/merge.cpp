// The merge of partial results, and its gradients. Each device has one kernel for them, so the
// backend follows the tensors and can't be forced.
#include "kernels/cuda/attention/merge.h"

#include "fulmen/attention.h"
#include "kernels/cpu/cpu.h"
#include "ops/attention/head_layout.h"
#include "ops/attention/score_mod.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gpu_call.h"
#include "runtime/build.h"

namespace fulmen {
namespace {

using kernels::HeadTensor;
using ops::Argument;
using ops::Checks;

/// `first` sets the shape of all the other tensors.
kernels::HeadShape merge_shape(const Checks& check, Argument first) {
  check.input(first);
  if (!ops::is_packed(first.view)) check.rank(first, 4, "[B, Sq, H, D] (or [T, H, D])");
  ops::check_head_dim(check, first);
  return ops::head_shape(first.view);
}

HeadTensor input_like(const Checks& check, Argument tensor, Argument like) {
  check.input(tensor);
  check.same_shape(tensor, like);
  check.floating(tensor);
  return ops::head_tensor(tensor.view);
}

HeadTensor output_like(const Checks& check, Argument tensor, Argument like) {
  check.output(tensor);
  check.same_shape(tensor, like);
  check.floating(tensor);
  return ops::head_tensor(tensor.view);
}

/// Merging in place is safe only when each element lands on the one that it came from.
void check_in_place(const Checks& check, Argument output, Argument input) {
  if (output.view.data != input.view.data) return;
  bool same = size_of(output.view.dtype) == size_of(input.view.dtype);
  for (int axis = 0; axis < output.view.rank; ++axis) {
    same &= output.view.shape[axis] == 1 || output.view.strides[axis] == input.view.strides[axis];
  }
  if (same) return;
  check.bad_value(output.name, " shares memory with ", input.name,
                  " in another layout; expected the same strides and element size");
}

Backend backend_for(const Checks& check) {
  return ops::require_backend(check, {check.device(), Backend::kAuto, {}});
}

}  // namespace

void merge_attention(const AttentionResult& a, const AttentionResult& b,
                     const AttentionResult& merged, const Context& context) {
  const Argument first{"out_a", a.out};
  const Checks check("merge_attention", first);
  const kernels::MergeParams params{
      .shape = merge_shape(check, first),
      .a = {input_like(check, first, first), ops::input_lse(check, {"lse_a", a.lse}, a.out)},
      .b = {input_like(check, {"out_b", b.out}, first),
            ops::input_lse(check, {"lse_b", b.lse}, a.out)},
      .merged = {output_like(check, {"out", merged.out}, first),
                 ops::output_lse(check, {"lse", merged.lse}, a.out)}};
  const Backend backend = backend_for(check);
  if (ops::is_empty(a.out)) return;
  check_in_place(check, {"out", merged.out}, first);
  check_in_place(check, {"out", merged.out}, {"out_b", b.out});
  check_in_place(check, {"lse", merged.lse}, {"lse_a", a.lse});
  check_in_place(check, {"lse", merged.lse}, {"lse_b", b.lse});

  if (backend == Backend::kCpu) {
    kernels::cpu::merge(params, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    const ops::GpuCall call(check, context);
    kernels::cuda::merge(params, call.launch());
  }
}

void merge_attention_backward(const TensorView& dout, const std::optional<TensorView>& dlse,
                              const AttentionResult& a, const AttentionResult& b,
                              const AttentionResult& da, const AttentionResult& db,
                              const Context& context) {
  const Argument first{"out_a", a.out};
  const Checks check("merge_attention_backward", first);
  const kernels::MergeBackwardParams params{
      .shape = merge_shape(check, first),
      .a = {input_like(check, first, first), ops::input_lse(check, {"lse_a", a.lse}, a.out)},
      .b = {input_like(check, {"out_b", b.out}, first),
            ops::input_lse(check, {"lse_b", b.lse}, a.out)},
      .dmerged = {input_like(check, {"dout", dout}, first),
                  dlse ? ops::input_lse(check, {"dlse", *dlse}, a.out) : kernels::RowTensor{}},
      .da = {output_like(check, {"dout_a", da.out}, first),
             ops::output_lse(check, {"dlse_a", da.lse}, a.out)},
      .db = {output_like(check, {"dout_b", db.out}, first),
             ops::output_lse(check, {"dlse_b", db.lse}, a.out)}};
  const Backend backend = backend_for(check);
  if (ops::is_empty(a.out)) return;

  if (backend == Backend::kCpu) {
    kernels::cpu::merge_backward(params, ops::cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    const ops::GpuCall call(check, context);
    kernels::cuda::merge_backward(params, call.launch());
  }
}

}  // namespace fulmen

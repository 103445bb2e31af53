#include "ops/layers/sampling.h"

#include <type_traits>

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/layers/layers.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {
namespace {

using kernels::SamplingRow;
using kernels::TokenAdjustment;

template <typename T>
T* dense_data(const Checks& check, Argument tensor, std::initializer_list<std::int64_t> shape,
              const char* meaning) {
  check.input(tensor);
  check.dtype(tensor, std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt32);
  check.shape(tensor, shape, meaning);
  const TensorView dense = TensorView::contiguous(nullptr, tensor.view.dtype, shape);
  for (int axis = 0; axis < dense.rank; ++axis) {
    if (tensor.view.strides[axis] == dense.strides[axis]) continue;
    check.bad_value(tensor.name, " has stride ", tensor.view.strides[axis], " on axis ", axis,
                    "; expected a contiguous tensor");
  }
  return static_cast<T*>(tensor.view.data);
}

}  // namespace

void sample(const TensorView& logits, const SamplingRules& rules, const Samples& samples,
            const Context& context) {
  const auto& [settings, adjustments, masks] = rules;
  const Checks check("sample", {"logits", logits});
  const auto rows = static_cast<int>(logits.shape[0]);
  const auto vocabulary = static_cast<int>(logits.shape[1]);
  const auto count = static_cast<int>(adjustments.shape[0]);
  const auto width = static_cast<int>(samples.top_tokens.shape[1]);
  const kernels::SamplingParams params{
      .rows = rows,
      .vocabulary = vocabulary,
      .logits = dense_data<float>(check, {"logits", logits}, {rows, vocabulary}, "[R, V]"),
      .settings = dense_data<SamplingRow>(check, {"settings", settings},
                                          {rows, kWordsIn<SamplingRow>}, "R rows of settings"),
      .adjustments = dense_data<TokenAdjustment>(check, {"adjustments", adjustments},
                                                 {count, kWordsIn<TokenAdjustment>}, "whole rows"),
      .adjustment_count = count,
      .masks = dense_data<std::uint32_t>(check, {"masks", masks},
                                         {masks.shape[0], kernels::mask_words(vocabulary)},
                                         "a bit for each token"),
      .mask_count = static_cast<int>(masks.shape[0]),
      .history = dense_data<std::int32_t>(check, {"history", samples.history},
                                          {samples.history.shape[0]}, "one axis"),
      .history_size = static_cast<int>(samples.history.shape[0]),
      .tokens = dense_data<std::int32_t>(check, {"tokens", samples.tokens}, {rows}, "[R]"),
      .logprobs = dense_data<float>(check, {"logprobs", samples.logprobs}, {rows}, "[R]"),
      .top_tokens = dense_data<std::int32_t>(check, {"top_tokens", samples.top_tokens},
                                             {rows, width}, "[R, K]"),
      .top_logprobs =
          dense_data<float>(check, {"top_logprobs", samples.top_logprobs}, {rows, width}, "[R, K]"),
      .top_width = width};
  if (vocabulary == 0 || width > vocabulary) {
    check.bad_value("logits has ", vocabulary, " columns; expected at least 1, and at least the ",
                    width, " of top_tokens");
  }
  if (rows == 0) return;
  if (!runs_on_gpu(check)) {
    kernels::cpu::sample(params, cpu_threads(check, context));
  } else if constexpr (runtime::kBuild.cuda) {
    GpuCall call(check, context);
    kernels::cuda::sample(params, call.workspace(kernels::cuda::sampling_workspace(params)),
                          call.launch());
  }
}

}  // namespace fulmen::ops

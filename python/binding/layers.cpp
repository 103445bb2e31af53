#include "layers.h"

#include <cstddef>

#include "call.h"
#include "layers/rope.h"
#include "ops/layers/layers.h"
#include "ops/layers/sampling.h"

namespace fulmen::python {
namespace {

using kernels::GateFunction;

void bind_rms_norm(Call& call) {
  const TensorView x = call.tensor("x");
  const TensorView out = call.tensor("out");
  ops::Norm norm{call.tensor("weight"), std::nullopt};
  call.read("epsilon", norm.epsilon);
  call.run(x.device, [&](const Context& context) { ops::add_and_norm(x, {}, norm, out, context); });
}

void bind_apply_gates(Call& call) {
  const TensorView x = call.tensor("x");
  const TensorView out = call.tensor("out");
  bool silu = false;
  call.read("silu", silu);
  const ops::ScaleOptions options{
      .gates = call.tensor("gates"),
      .gate_function = silu ? GateFunction::kSilu : GateFunction::kSigmoid,
      .addend = call.optional_tensor("addend")};
  call.run(x.device, [&](const Context& context) { ops::scale_rows(x, out, options, context); });
}

void bind_rotate(Call& call) {
  const TensorView x = call.tensor("x");
  const TensorView cos = call.tensor("cos");
  const TensorView sin = call.tensor("sin");
  const TensorView positions = call.tensor("positions", Call::kInt32);
  call.run(x.device, [&](const Context& context) { ops::rotate(x, cos, sin, positions, context); });
}

/// A row of `settings` is a token and then zeros. The sampler scores that token, draws none, and
/// leaves the logits as they are.
void bind_score_tokens(Call& call) {
  static_assert(offsetof(kernels::SamplingRow, given) == 0);
  const TensorView logits = call.tensor("logits", Call::kFloat32);
  const auto empty = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(logits.data, dtype, shape, logits.device);
  };
  const std::int64_t rows = logits.shape[0];
  const ops::SamplingRules rules{
      call.tensor("settings", Call::kInt32),
      empty(DType::kInt32, {0, ops::kWordsIn<kernels::TokenAdjustment>}),
      empty(DType::kInt32, {0, kernels::mask_words(static_cast<int>(logits.shape[1]))})};
  const ops::Samples samples{call.tensor("tokens", Call::kInt32),
                             call.tensor("logprobs", Call::kFloat32),
                             empty(DType::kInt32, {rows, 0}), empty(DType::kFloat32, {rows, 0}),
                             empty(DType::kInt32, {0})};
  call.run(logits.device,
           [&](const Context& context) { ops::sample(logits, rules, samples, context); });
}

/// The bytes of the cosines and of the sines, each fp32 [positions, pairs].
nb::tuple rope_tables(const char* config_json, int head_dim, int positions) {
  const auto config = checkpoint::Json::parse(config_json, "the model's config");
  const layers::Rope rope =
      layers::read_rope(config, layers::rope_settings(config), head_dim, {.partial = 1}, {});
  const layers::RopeTables tables(rope, positions, Device::cpu(), {});
  const std::size_t size = sizeof(float) * positions * rope.frequencies.size();
  return nb::make_tuple(nb::bytes(tables.cos.data, size), nb::bytes(tables.sin.data, size));
}

}  // namespace

void define_layer_functions(nb::module_& module) {
  Call::define(module, "rms_norm", &bind_rms_norm);
  Call::define(module, "apply_gates", &bind_apply_gates);
  Call::define(module, "rotate", &bind_rotate);
  Call::define(module, "score_tokens", &bind_score_tokens);
  module.attr("SAMPLING_ROW_WORDS") = ops::kWordsIn<kernels::SamplingRow>;
  module.def("rope_tables", &rope_tables);
}

}  // namespace fulmen::python

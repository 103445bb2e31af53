#include "layers/moe.h"

#include <algorithm>

#include "core/views.h"
#include "ops/layers/layers.h"

namespace fulmen::layers {
namespace {

/// From one layer with the rows of all the experts.
Linear by_expert(Linear layer, std::int64_t experts) {
  layer.weight.values = split_first(layer.weight.values, experts);
  for (std::optional<TensorView>* view :
       {&layer.weight.scales, &layer.weight.block_scales, &layer.weight.order, &layer.bias}) {
    if (*view) *view = split_first(**view, experts);
  }
  return layer;
}

TensorView logits_of(Pass& pass, const Linear& layer, const Input& x) {
  const TensorView logits = pass.allocate(DType::kFloat32, {pass.tokens(), layer.outputs()});
  layer.write(pass, x, logits);
  return logits;
}

}  // namespace

Moe sharded_experts(Builder& builder, const StoredLinear& router,
                    const std::vector<StoredExpert>& experts, int top_k) {
  const Range own = builder.shard.of(
      experts[0].down.inputs(), checkpoint::column_unit(builder.parameters), "an expert's width");
  std::vector<StoredLinear> ups;
  std::vector<StoredLinear> downs;
  for (StoredExpert expert : experts) {
    expert.gate.expert = expert.up.expert = expert.down.expert = static_cast<int>(downs.size());
    ups.push_back(expert.gate.rows(own));
    ups.push_back(expert.up.rows(own));
    downs.push_back(expert.down);
  }
  Builder without_adapters{builder.parameters, builder.shard, {}};  // Grouped GEMMs apply none.
  const Linear up = by_expert(Linear::joined(without_adapters, ups), std::ssize(experts));
  const Linear down = by_expert(Linear::sharded(without_adapters, downs, own), std::ssize(experts));
  return {Linear::gate(builder, {router}),
          up.weight,
          down.weight,
          {.top_k = top_k, .up_bias = up.bias, .down_bias = down.bias}};
}

Partial Moe::operator()(Pass& pass, const Input& x, const Input& router_input) const {
  const Partial routed = pass.partial(x.values.shape[1]);
  const TensorView logits = logits_of(pass, router, router_input);
  ExpertsOptions own = options;
  own.batch_invariant = pass.options().batch_invariant;
  own.fp8_activations = pass.options().fp8_activations;
  own.fp8_x = x.fp8;
  // The operation keeps both GEMMs' results for each choice in the queue's workspace, and a copy in
  // FP8 or in the order of weights that have one.
  const auto copied = [&](const Weight& weight) {
    if (own.fp8_activations) return weight.values.shape[2];
    return weight.order ? weight.values.shape[2] * (weight.format == WeightFormat::kInt4 ? 2 : 1)
                        : 0;
  };
  pass.count_workspace(
      pass.tokens() * options.top_k * size_of(x.values.dtype) *
      (up.values.shape[1] / 2 + x.values.shape[1] + std::max(copied(up), copied(down))));
  pass.launch([&](const Context& context) {
    mixture_of_experts(x.values, logits, up, down, routed.values, own, context);
  });
  if (!shared_expert) return routed;
  if (!shared_gate) return (*shared_expert)(pass, x, routed);

  const Partial shared = (*shared_expert)(pass, x);
  const TensorView gates = logits_of(pass, *shared_gate, x);
  pass.launch([&](const Context& context) {
    ops::scale_rows(
        shared.values, routed.values,
        {.gates = gates, .gate_function = kernels::GateFunction::kSigmoid, .addend = routed.values},
        context);
  });
  return routed;
}

}  // namespace fulmen::layers

#include "layers/norm.h"

#include <algorithm>

#include "checkpoint/stored_linear.h"
#include "core/views.h"

namespace fulmen::layers {

Residual::Residual(Pass& pass, std::int64_t hidden)
    : pass_(pass),
      values_(pass.allocate(DType::kFloat32, {pass.tokens(), hidden})),
      normed_(pass.activations(hidden)),
      options_{.fp8 = pass.options().fp8_activations ? std::optional(pass.fp8_rows(hidden))
                                                     : std::nullopt},
      mark_(pass.mark()) {}

void Residual::mark_layer() {
  const int layer = layers_marked_++;
  const std::optional<Taps>& taps = pass_.batch().taps;
  if (!taps) return;
  const auto found = std::ranges::find(taps->layers, layer);
  if (found == taps->layers.end()) return;
  const std::int64_t hidden = values_.shape[1];
  tap_ = slice(taps->states, 1, (found - taps->layers.begin()) * hidden, hidden);
}

Input Residual::read(const ops::Norm& norm) {
  pass_.launch([&](const Context& context) {
    ops::add_and_norm(values_, pending_, norm, normed_, context, options_);
    if (tap_) ops::add_and_norm(values_, {}, {}, *tap_, context);
  });
  pending_.reset();
  tap_.reset();
  options_.sum_scale = 1;
  options_.addend_norm = {};
  pass_.release(mark_);
  return {normed_, options_.fp8};
}

Norm Norm::rms(Builder& builder, const checkpoint::Slice& weight, float epsilon) {
  return {{builder.parameters.vector({weight}), std::nullopt, epsilon}};
}

Norm Norm::rms_of_heads(Builder& builder, const std::vector<checkpoint::Slice>& weights, int heads,
                        float epsilon) {
  checkpoint::Parameters& parameters = builder.parameters;
  const TensorView all =
      parameters.ones(parameters.dtype_of(weights[0]), std::int64_t{heads} * weights[0].row_count);
  parameters.place(weights, one_by_one(all));
  return {{split_first(all, heads), std::nullopt, epsilon}};
}

Norm Norm::layer_norm(Builder& builder, const std::string& name, int size, float epsilon) {
  checkpoint::Parameters& parameters = builder.parameters;
  return {{parameters.vector({declare_norm_weight(builder, name, size)}),
           parameters.vector({parameters.declare(name + ".bias", {size}, checkpoint::kBias)}),
           epsilon, true}};
}

TensorView Norm::operator()(Pass& pass, const TensorView& x, DType dtype) const {
  const TensorView out = pass.allocate(dtype, {x.shape[0], x.shape[1]});
  write(pass, x, out);
  return out;
}

void Norm::write(const Pass& pass, const TensorView& x, const TensorView& out) const {
  pass.launch([&](const Context& context) { ops::add_and_norm(x, {}, norm, out, context); });
}

checkpoint::Slice declare_norm_weight(Builder& builder, const std::string& name, int size,
                                      bool zero_centered) {
  const auto add_one = [](std::vector<float> weights) {
    for (float& weight : weights) weight += 1;
    return weights;
  };
  return builder.parameters.declare(
      name + ".weight", {size},
      zero_centered ? checkpoint::Declaration{.transform = checkpoint::Transform{{size}, add_one}}
                    : checkpoint::Declaration{.random = {.mean = 1}});
}

}  // namespace fulmen::layers

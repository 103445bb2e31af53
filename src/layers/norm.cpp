#include "layers/norm.h"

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

Input Residual::read(const ops::Norm& norm) {
  pass_.launch([&](const Context& context) {
    ops::add_and_norm(values_, pending_, norm, normed_, context, options_);
  });
  pending_.reset();
  pass_.release(mark_);
  return {normed_, options_.fp8};
}

Norm Norm::rms(Builder& builder, const std::vector<checkpoint::Slice>& weight, float epsilon) {
  const TensorView all = builder.parameters.vector(weight);
  return {{weight.size() > 1 ? split_first(all, std::ssize(weight)) : all, std::nullopt, epsilon}};
}

Norm Norm::layer_norm(Builder& builder, const std::string& name, int size, float epsilon) {
  checkpoint::Parameters& parameters = builder.parameters;
  return {{parameters.vector({declare_norm_weight(builder, name, size)}),
           parameters.vector({parameters.declare(name + ".bias", {size}, checkpoint::kBias)}),
           epsilon, true}};
}

TensorView Norm::operator()(Pass& pass, const Partial& update) const {
  const TensorView x = pass.all_reduce(update);
  const TensorView out = pass.allocate(DType::kFloat32, {x.shape[0], x.shape[1]});
  pass.launch([&](const Context& context) { ops::add_and_norm(x, {}, norm, out, context); });
  return out;
}

void Norm::in_place(Pass& pass, const TensorView& x) const {
  pass.launch([&](const Context& context) { ops::add_and_norm(x, {}, norm, x, context); });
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

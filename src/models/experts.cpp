#include "models/experts.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/views.h"
#include "kernels/params/routing.h"

namespace fulmen::models {
namespace {

/// From one layer with the rows of all the experts.
Linear by_expert(Linear layer, int experts) {
  layer.weight.values = split_first(layer.weight.values, experts);
  for (std::optional<TensorView>* view :
       {&layer.weight.scales, &layer.weight.block_scales, &layer.bias}) {
    if (*view) *view = split_first(**view, experts);
  }
  return layer;
}

}  // namespace

ExpertCounts expert_counts(const Json& config) {
  const Json count = config.at(config.find("num_experts") ? "num_experts" : "num_local_experts");
  const auto experts = static_cast<int>(count.integer(1, kernels::kMostExperts));
  const Json top_k = config.at("num_experts_per_tok");
  return {experts, static_cast<int>(top_k.integer(1, std::min(experts, kernels::kMostChoices)))};
}

Experts shared_experts(Weights& weights, ExpertCounts counts, const Projection& router,
                       const std::function<StoredExpert(int)>& expert_at) {
  std::vector<Projection> ups;
  std::vector<Projection> downs;
  Range own;
  for (int i = 0; i < counts.experts; ++i) {
    const StoredExpert expert = expert_at(i);
    own = weights.options().share.of(expert.down.weight.inputs(), column_unit(weights),
                                     "an expert's width");
    ups.push_back(expert.gate.rows(own));
    ups.push_back(expert.up.rows(own));
    downs.push_back(expert.down);
  }
  const Linear up = by_expert(joined_layer(weights, ups), counts.experts);
  const Linear down = by_expert(partial_layer(weights, downs, own), counts.experts);
  return {exact_layer(weights, router),
          up.weight,
          down.weight,
          {.top_k = counts.top_k, .up_bias = up.bias, .down_bias = down.bias}};
}

Experts load_experts(Weights& weights, const std::string& name, ExpertNames names,
                     ExpertCounts counts, int hidden, int width) {
  const std::string ups = name + "experts.gate_up_proj";
  const std::string downs = name + "experts.down_proj";
  const auto stacked = [&](int i) -> StoredExpert {
    const Projection both{
        {ups, select(weights.stored(ups, {counts.experts, 2 * width, hidden}), i)}};
    return {both.rows({0, width}),
            both.rows({width, 2 * width}),
            {{downs, select(weights.stored(downs, {counts.experts, hidden, width}), i)}}};
  };
  const auto apart = [&](int i) -> StoredExpert {
    const std::string own = concat(name, "experts.", i, ".");
    return {projection(weights, own + names.gate, width, hidden, false),
            projection(weights, own + names.up, width, hidden, false),
            projection(weights, own + names.down, hidden, width, false)};
  };
  return shared_experts(
      weights, counts, projection(weights, name + "gate", counts.experts, hidden, false),
      [&](int i) { return weights.find(ups) != nullptr ? stacked(i) : apart(i); });
}

}  // namespace fulmen::models

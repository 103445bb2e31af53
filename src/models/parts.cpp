#include "models/parts.h"

#include "kernels/attention.h"

namespace fulmen::models {

int size_at(const Json& config, const char* key) {
  return static_cast<int>(config.at(key).integer(1, kLargestSize));
}

int size_or(const Json& config, const char* key, int fallback) {
  return config.find(key) ? size_at(config, key) : fallback;
}

int even_share(const Json& config, int hidden, const char* heads_key) {
  const int heads = size_at(config, heads_key);
  if (hidden % heads != 0) config.at(heads_key).reject("a divisor of the hidden size, ", hidden);
  return hidden / heads;
}

void check_head_dim(const Json& config, const char* key, int head_dim) {
  if (head_dim <= kernels::kMaxHeadDim) return;
  config.at(key).reject("heads of at most ", kernels::kMaxHeadDim, " dims, not ", head_dim);
}

ModelShape gpt_shape(const Json& config) {
  const int hidden = size_at(config, "n_embd");
  const int heads = size_at(config, "n_head");
  const int head_dim = even_share(config, hidden, "n_head");
  check_head_dim(config, "n_head", head_dim);
  return {.layers = size_at(config, "n_layer"),
          .hidden = hidden,
          .heads = heads,
          .kv_heads = heads,
          .head_dim = head_dim,
          .intermediate = size_or(config, "n_inner", 4 * hidden),
          .vocabulary = size_at(config, "vocab_size"),
          .context = size_at(config, "n_positions")};
}

Activation gpt_activation(const Json& config) {
  const std::optional<Json> given = config.find("activation_function");
  if (!given) return Activation::kGeluTanh;
  const std::string name = given->text();
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    return Activation::kGeluTanh;
  }
  if (name == "gelu") return Activation::kGelu;
  if (name == "silu" || name == "swish") return Activation::kSilu;
  given->reject(R"("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "silu" or "swish")");
}

ops::Norm rms_norm(Weights& weights, const std::string& name, int size, float epsilon) {
  return {weights.get({name + ".weight", {size}}), std::nullopt, epsilon, false};
}

ops::Norm layer_norm(Weights& weights, const std::string& name, int size, float epsilon) {
  return {weights.get({name + ".weight", {size}}), weights.get({name + ".bias", {size}}), epsilon,
          true};
}

Linear linear_layer(Weights& weights, const std::vector<Projection>& projections,
                    std::int64_t inputs, bool has_bias) {
  std::vector<WeightPart> matrices;
  std::vector<WeightPart> biases;
  for (const auto& [name, outputs] : projections) {
    matrices.push_back({name + ".weight", {outputs, inputs}});
    biases.push_back({name + ".bias", {outputs}});
  }
  return {weights.join(matrices), has_bias ? std::optional(weights.join(biases)) : std::nullopt};
}

void load_vocabulary(Weights& weights, const std::string& table_name, bool tied, Model& model) {
  const std::vector<std::int64_t> shape{model.shape.vocabulary, model.shape.hidden};
  const WeightPart table{table_name + ".weight", shape};
  const WeightPart head{"lm_head.weight", shape};
  // A tied checkpoint may store either of the two, or both.
  const bool has_table = weights.is_stored(table.name);
  const bool has_head = weights.is_stored(head.name);
  model.token_table = weights.get(tied && has_head && !has_table ? head : table);
  model.head.weight = tied && !(has_head && has_table) ? model.token_table : weights.get(head);
}

}  // namespace fulmen::models

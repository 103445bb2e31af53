#include "models/parts.h"

#include "core/views.h"
#include "kernels/params/attention.h"

namespace fulmen::models {
namespace {

Linear load_layer(Weights& weights, const std::vector<Projection>& parts,
                  std::optional<Range> inputs, std::optional<WeightFormat> round_to) {
  const bool takes_bias = !inputs || weights.options().share.rank == 0;
  std::vector<StoredWeight> matrices;
  std::vector<TensorView> biases;
  for (const Projection& part : parts) {
    matrices.push_back(part.weight);
    if (part.bias && takes_bias) biases.push_back(*part.bias);
  }
  return {load_weight(weights, matrices, inputs.value_or(Range{0, matrices[0].inputs()}), round_to),
          biases.empty() ? std::nullopt : std::optional(weights.join(biases))};
}

}  // namespace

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
  return {weights.get(name + ".weight", {size}), std::nullopt, epsilon, false};
}

ops::Norm layer_norm(Weights& weights, const std::string& name, int size, float epsilon) {
  return {weights.get(name + ".weight", {size}), weights.get(name + ".bias", {size}), epsilon,
          true};
}

Projection Projection::rows(Range range, int first, int step) const {
  Projection part{weight.rows(range, first, step)};
  if (bias) part.bias = slice(every_nth(*bias, first, step), 0, range.begin, range.size());
  return part;
}

Projection projection(Weights& weights, const std::string& name, int outputs, int inputs,
                      bool has_bias) {
  return {find_weight(weights, name, outputs, inputs),
          has_bias ? std::optional(weights.stored(name + ".bias", {outputs})) : std::nullopt};
}

Linear joined_layer(Weights& weights, const std::vector<Projection>& parts) {
  return load_layer(weights, parts, std::nullopt, weights.options().round_to);
}

Linear partial_layer(Weights& weights, const std::vector<Projection>& parts, Range inputs) {
  return load_layer(weights, parts, inputs, weights.options().round_to);
}

Linear exact_layer(Weights& weights, const Projection& whole) {
  return load_layer(weights, {whole}, std::nullopt, std::nullopt);
}

Attention shared_attention(Weights& weights, const ModelShape& shape, const Projection& q,
                           const Projection& k, const Projection& v, const Projection& out) {
  const Share& share = weights.options().share;
  const Range queries = share.of_heads(shape.heads) * shape.head_dim;
  const Range keys = share.of_kv_heads(shape.kv_heads) * shape.head_dim;
  return {joined_layer(weights, {q.rows(queries), k.rows(keys), v.rows(keys)}),
          partial_layer(weights, {out}, queries)};
}

Mlp shared_mlp(Weights& weights, const std::vector<Projection>& up, Activation activation,
               const Projection& down) {
  const Range own =
      weights.options().share.of(down.weight.inputs(), column_unit(weights), "an MLP's width");
  std::vector<Projection> parts;
  parts.reserve(up.size());
  for (const Projection& whole : up) parts.push_back(whole.rows(own));
  return {joined_layer(weights, parts), activation, partial_layer(weights, {down}, own)};
}

void load_vocabulary(Weights& weights, const std::string& table_name, bool tied, Model& model) {
  const ModelShape& shape = model.shape;
  model.share = weights.options().share;
  const Range own = model.share.of_vocabulary(shape.vocabulary);
  // A tied checkpoint may store either of the two, or both.
  const bool has_table = weights.find(table_name + ".weight") != nullptr;
  const bool has_head = weights.find("lm_head.weight") != nullptr;
  const std::string name = tied && has_head && !has_table ? "lm_head" : table_name;
  const TensorView table = weights.stored(name + ".weight", {shape.vocabulary, shape.hidden});
  model.token_table = weights.join({slice(table, 0, own.begin, own.size())});
  if (tied && !(has_head && has_table)) {
    model.head = {{model.token_table}};
  } else {
    model.head = exact_layer(
        weights, projection(weights, "lm_head", shape.vocabulary, shape.hidden, false).rows(own));
  }
}

}  // namespace fulmen::models

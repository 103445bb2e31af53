#include "models/model.h"

#include "kernels/params/score_mod.h"

namespace fulmen::models {

Frame declare_frame(Builder& builder, const ModelShape& shape, const std::string& table_name,
                    bool tied) {
  builder.note("num_hidden_layers", shape.layers);
  checkpoint::Parameters& parameters = builder.parameters;
  const Range own = builder.shard.of_vocabulary(shape.vocabulary);
  const std::string head =
      shape.root.starts_with("language_model.") ? "language_model.lm_head" : "lm_head";
  // A tied checkpoint may store either of the two, or both.
  const bool has_table = parameters.find(shape.root + table_name + ".weight") != nullptr;
  const bool has_head = parameters.find(head + ".weight") != nullptr;
  const std::string name = tied && has_head && !has_table ? head : shape.root + table_name;

  // Random layers add much the same to every token of a sequence. Unless the tokens' own rows
  // outweigh that, all go to the same few experts. A head of such rows would only repeat its input.
  const checkpoint::Normal random{.deviation = tied ? 0.02F : 8.0F};
  const TensorView table = parameters.matrix(
      {parameters.declare(name + ".weight", {shape.vocabulary, shape.hidden}, {.random = random})
           .rows(own)});
  // As in transformers, two that are stored with different values are not tied.
  const std::string other = (name == head ? shape.root + table_name : head) + ".weight";
  const bool shares =
      tied && (!has_head || !has_table || parameters.are_equal(other, name + ".weight"));
  if (shares) parameters.alias(other, name + ".weight");
  const layers::Linear linear =
      shares ? layers::Linear{.weight = {table}, .is_exact = true}
             : layers::Linear::exact(
                   builder,
                   {declare_linear(parameters, head, shape.vocabulary, shape.hidden).rows(own)});
  return {shape, {table, shape.vocabulary, builder.shard}, {linear, shape.vocabulary}};
}

std::string find_root(const Builder& builder, std::initializer_list<const char*> roots) {
  for (const char* root : roots) {
    if (builder.parameters.has_prefix(root)) return root;
  }
  return "";
}

int count_layers(const Json& config, const char* key) {
  return static_cast<int>(config.at(key).integer(1, kMostLayers));
}

int even_head_dim(const Json& config, int hidden, const char* heads_key) {
  const int heads = config.size_at(heads_key);
  if (hidden % heads != 0) config.at(heads_key).reject("a divisor of the hidden size, ", hidden);
  return hidden / heads;
}

void check_head_dim(const Json& config, const char* key, int head_dim) {
  if (head_dim <= kernels::kMaxWideHeadDim) return;
  config.at(key).reject("heads of at most ", kernels::kMaxWideHeadDim, " dims, not ", head_dim);
}

}  // namespace fulmen::models

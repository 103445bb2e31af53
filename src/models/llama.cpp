// Llama 2 and 3, SmolLM2, and the frame of their relatives: RMSNorm, RoPE, grouped heads, SwiGLU.
#include "models/families.h"
#include "models/parts.h"

namespace fulmen::models {
namespace {

ModelShape llama_shape(const Json& config, const LlamaTraits& traits) {
  ModelShape shape;
  shape.layers = size_at(config, "num_hidden_layers");
  shape.hidden = size_at(config, "hidden_size");
  shape.heads = size_at(config, "num_attention_heads");
  shape.kv_heads = size_or(config, "num_key_value_heads", shape.heads);
  if (shape.heads % shape.kv_heads != 0) {
    config.at("num_key_value_heads").reject("a divisor of num_attention_heads, ", shape.heads);
  }
  const char* source = config.find("head_dim") ? "head_dim" : "num_attention_heads";
  shape.head_dim = config.find("head_dim") ? size_at(config, source)
                   : traits.head_dim       ? *traits.head_dim
                                           : even_share(config, shape.hidden, source);
  check_head_dim(config, source, shape.head_dim);
  if (shape.head_dim % 2 != 0) config.at(source).reject("an even head dim, not ", shape.head_dim);
  if (shape.heads > kLargestSize / shape.head_dim) {
    config.at("num_attention_heads").reject("at most ", kLargestSize / shape.head_dim);
  }
  shape.intermediate = size_at(config, "intermediate_size");
  shape.vocabulary = size_at(config, "vocab_size");
  shape.context = size_or(config, "max_position_embeddings", 2048);
  return shape;
}

Attention load_attention(Weights& weights, const std::string& name, const ModelShape& shape,
                         const LlamaTraits& traits, float epsilon) {
  const int queries = shape.heads * shape.head_dim;
  const int keys = shape.kv_heads * shape.head_dim;
  Attention attention{
      .qkv = linear_layer(
          weights, {{name + "q_proj", queries}, {name + "k_proj", keys}, {name + "v_proj", keys}},
          shape.hidden, traits.qkv_bias),
      .out = linear_layer(weights, {{name + "o_proj", shape.hidden}}, queries, traits.out_bias)};
  if (traits.head_norms) {
    attention.q_norm = rms_norm(weights, name + "q_norm", shape.head_dim, epsilon);
    attention.k_norm = rms_norm(weights, name + "k_norm", shape.head_dim, epsilon);
  }
  return attention;
}

Mlp load_mlp(Weights& weights, const std::string& name, const ModelShape& shape, bool has_bias) {
  const int width = shape.intermediate;
  return {.up = linear_layer(weights, {{name + "gate_proj", width}, {name + "up_proj", width}},
                             shape.hidden, has_bias),
          .activation = Activation::kSwiglu,
          .down = linear_layer(weights, {{name + "down_proj", shape.hidden}}, width, has_bias)};
}

}  // namespace

Model load_llama_like(const Json& config, Weights& weights, const LlamaTraits& traits) {
  const std::optional<Json> activation = config.find("hidden_act");
  if (activation && activation->text() != "silu" && activation->text() != "swish") {
    activation->reject(R"("silu")");
  }
  Model model;
  ModelShape& shape = model.shape = llama_shape(config, traits);
  model.rope = read_rope(config, shape.head_dim, shape.context);
  const auto epsilon = static_cast<float>(config.positive_or("rms_norm_eps", 1e-6));
  const auto norm = [&](const std::string& name) {
    return rms_norm(weights, name, shape.hidden, epsilon);
  };

  const std::string root = weights.prefix_if_used("model.");
  const bool tied = config.boolean_or("tie_word_embeddings", false);
  load_vocabulary(weights, root + "embed_tokens", tied, model);
  for (int i = 0; i < shape.layers; ++i) {
    const std::string layer = concat(root, "layers.", i, ".");
    model.blocks.push_back(
        {.attention_norm = norm(layer + "input_layernorm"),
         .attention = load_attention(weights, layer + "self_attn.", shape, traits, epsilon),
         .mlp_norm = norm(layer + "post_attention_layernorm"),
         .mlp = load_mlp(weights, layer + "mlp.", shape, traits.mlp_bias)});
  }
  model.final_norm = norm(root + "norm");
  return model;
}

Model load_llama(const Json& config, Weights& weights) {
  const bool bias = config.boolean_or("attention_bias", false);
  return load_llama_like(
      config, weights,
      {.qkv_bias = bias, .out_bias = bias, .mlp_bias = config.boolean_or("mlp_bias", false)});
}

}  // namespace fulmen::models

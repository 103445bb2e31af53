#include "models/llama_parts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "kernels/params/routing.h"

namespace fulmen::models {
namespace {

using checkpoint::kLargestSize;
using layers::StoredLinear;

ModelShape llama_shape(const Json& config, const Builder& builder) {
  return {.layers = count_layers(config, "num_hidden_layers"),
          .hidden = config.size_at("hidden_size"),
          .vocabulary = config.size_at("vocab_size"),
          .context = kLargestSize,  // Each RoPE lowers both.
          .usual_context = kLargestSize,
          .root = find_root(builder, {"language_model.model.", "model.language_model.", "model."})};
}

/// compressed-tensors stores the scale of an FP8 cache with the layer, and ModelOpt with its
/// projection.
float cache_scale(checkpoint::Parameters& parameters, const std::string& layer, const char* part) {
  for (const std::string& name :
       {concat(layer, part, "_scale"), concat(layer, part, "_proj.", part, "_scale"),
        concat(layer, "kv_scale")}) {
    const std::vector<float> scales = parameters.constants(name);
    if (scales.empty() && parameters.find(name) == nullptr) continue;
    // Of scales for each head, the largest lets none saturate.
    const float largest = scales.empty() ? 0 : std::ranges::max(scales);
    if (!std::isnormal(largest) || largest < 0) {
      refuse("tensor ", name, " is ", largest, "; expected a positive scale");
    }
    return largest;
  }
  return 1;
}

}  // namespace

AttentionStyle biased_attention(const Json& config, QkNorm qk_norm) {
  const bool bias = config.boolean_or("attention_bias", false);
  return {.qkv_bias = bias, .out_bias = bias, .qk_norm = qk_norm};
}

LlamaParts::LlamaParts(const Json& config, Builder& builder)
    : LlamaParts(config, builder,
                 declare_frame(builder, llama_shape(config, builder), "embed_tokens",
                               config.boolean_or("tie_word_embeddings", false))) {}

LlamaParts::LlamaParts(const Json& config, Builder& builder, Frame frame)
    : config(config),
      builder(builder),
      frame(std::move(frame)),
      layer_options(this->frame.shape.layers),
      layer_configs(this->frame.shape.layers, config) {}

int LlamaParts::head_dim(int index) const {
  const Json& own = layer_configs[index];
  const char* source = own.find("head_dim") ? "head_dim" : "num_attention_heads";
  const int dims =
      own.find("head_dim") ? own.size_at(source) : even_head_dim(own, frame.shape.hidden, source);
  check_head_dim(own, source, dims);
  if (dims % 2 != 0) own.at(source).reject("an even head dim, not ", dims);
  return dims;
}

float LlamaParts::epsilon() const {
  return builder.note("rms_norm_eps", static_cast<float>(config.positive_or("rms_norm_eps", 1e-6)));
}

Activation LlamaParts::activation(const char* key) const {
  const std::optional<Json> given = config.find(key);
  const bool is_gelu =
      given &&
      given->one_of({"silu", "swish", "gelu_pytorch_tanh", "gelu_new"}).starts_with("gelu");
  builder.note(key, is_gelu ? "gelu_pytorch_tanh" : "silu");
  return is_gelu ? Activation::kGeglu : Activation::kSwiglu;
}

int LlamaParts::declare(const layers::Rope& rope) {
  frame.shape.context = std::min(frame.shape.context, rope.context);
  frame.shape.usual_context = std::min(frame.shape.usual_context, rope.usual_context);
  // A drafter may have its target's, whose tables then serve both.
  const auto same = std::ranges::find(builder.ropes, rope);
  return same != builder.ropes.end() ? static_cast<int>(same - builder.ropes.begin())
                                     : builder.declare(rope);
}

void LlamaParts::use_rope(const layers::RopeStyle& style, std::optional<int> dims) {
  const int rope =
      declare(layers::read_rope(config, layers::rope_settings(config), dims ? *dims : head_dim(0),
                                style, builder.max_model_len));
  for (layers::AttentionOptions& options : layer_options) options.rope = rope;
}

std::optional<Json> LlamaParts::item_for_layer(const char* key, int index) const {
  const std::optional<Json> list = config.find(key);
  if (!list) return std::nullopt;
  const std::vector<Json> items = list->items();
  if (items.size() < layer_options.size()) list->reject("one for each layer");
  return items[index];
}

bool LlamaParts::is_sliding(int index, const std::function<bool(int)>& slides) const {
  const std::optional<Json> type = item_for_layer("layer_types", index);
  return type ? type->one_of({"full_attention", "sliding_attention"}) != "full_attention"
              : slides(index);
}

void LlamaParts::use_window() {
  if (!config.find("sliding_window")) return;
  for (layers::AttentionOptions& options : layer_options)
    options.window = config.size_at("sliding_window");
}

void LlamaParts::use_windows(const std::function<bool(int)>& slides) {
  for (int i = 0; config.find("sliding_window") && i < frame.shape.layers; ++i) {
    if (is_sliding(i, slides)) layer_options[i].window = config.size_at("sliding_window");
  }
}

void LlamaParts::use_layer_types(const std::function<bool(int)>& slides, double theta,
                                 std::optional<double> sliding_theta) {
  const std::optional<Json> by_type = config.find("rope_parameters");
  std::optional<Json> full = by_type ? by_type->find("full_attention") : std::nullopt;
  if (by_type && !full && !by_type->find("sliding_attention")) {
    if (sliding_theta) by_type->reject(R"(settings for "full_attention" and "sliding_attention")");
    full = by_type;
  }
  if (const std::optional<Json> scaling = config.find("rope_scaling")) {
    full = full ? scaling->with_defaults(*full) : scaling;
  }
  const Json without_theta = config.with_overrides(Json::parse(R"({"rope_theta": null})", ""));
  const std::optional<Json> local = by_type ? by_type->find("sliding_attention") : std::nullopt;
  std::map<std::pair<bool, int>, int> ropes;  // By type and head dim.
  const auto rope_of = [&](bool sliding, int dims) {
    if (!ropes.contains({sliding, dims})) {
      ropes[{sliding, dims}] = declare(layers::read_rope(
          sliding ? without_theta : config, sliding ? local : full, dims,
          {sliding ? sliding_theta.value_or(theta) : theta}, builder.max_model_len));
    }
    return ropes.at({sliding, dims});
  };
  for (int i = 0; i < frame.shape.layers; ++i)
    layer_options[i].rope = rope_of(is_sliding(i, slides), head_dim(i));
  use_windows(slides);
}

std::string LlamaParts::layer(int index) const {
  if (index == 0 && first_layer) return *first_layer;
  return concat(frame.shape.root, "layers.", index, ".");
}

StoredLinear LlamaParts::linear(const std::string& name, int outputs, int inputs,
                                bool has_bias) const {
  return declare_linear(builder.parameters, name, outputs, inputs, has_bias);
}

Norm LlamaParts::norm(const std::string& name) const {
  return Norm::rms(builder,
                   declare_norm_weight(builder, name, frame.shape.hidden, zero_centered_norms),
                   epsilon());
}

layers::AttentionOptions LlamaParts::attention_options(int index) const {
  layers::AttentionOptions options = layer_options[index];
  options.k_scale = cache_scale(builder.parameters, layer(index) + "self_attn.", "k");
  options.v_scale = cache_scale(builder.parameters, layer(index) + "self_attn.", "v");
  return options;
}

layers::StoredAttention LlamaParts::stored_attention(int index, const AttentionStyle& style,
                                                     bool has_keys) const {
  const std::string name = layer(index) + "self_attn.";
  const int hidden = frame.shape.hidden;
  const int inputs = style.inputs.value_or(hidden);
  const int dims = head_dim(index);
  const auto heads =
      static_cast<int>(config.at("num_attention_heads").integer(1, kLargestSize / dims));
  const int kv_heads = layer_configs[index].size_or("num_key_value_heads", heads);
  if (heads % kv_heads != 0) {
    layer_configs[index]
        .at("num_key_value_heads")
        .reject("a divisor of num_attention_heads, ", heads);
  }
  const Range q{0, heads * dims * (style.is_gated ? 2 : 1)};
  const Range k{q.end, q.end + kv_heads * dims};
  const Range v{k.end, k.end + k.size()};
  const auto projection = [&](const char* part, Range rows) -> std::vector<StoredLinear> {
    if (!style.is_fused) return {linear(name + part, rows.size(), inputs, style.qkv_bias)};
    return {linear(name + "qkv_proj", v.end, inputs, style.qkv_bias).rows(rows)};
  };
  layers::StoredAttention stored{heads,
                                 kv_heads,
                                 dims,
                                 projection("q_proj", q),
                                 {},
                                 {},
                                 linear(name + "o_proj", hidden, heads * dims, style.out_bias)};
  if (style.is_gated) {
    stored.gates = stored.q[0].runs({dims, 2 * dims}, 2 * dims);
    stored.q = stored.q[0].runs({0, dims}, 2 * dims);
  }
  if (has_keys) {
    stored.k = projection("k_proj", k);
    stored.v = style.keys_are_values ? stored.k : projection("v_proj", v);
  } else {
    for (const char* unused : {"k_", "v_"}) builder.parameters.skip(name + unused);
  }
  if (style.qk_norm != QkNorm::kNone) {
    const bool each = style.qk_norm == QkNorm::kEachHead;
    const auto weight = [&](const char* part, Range all) {
      return declare_norm_weight(builder, name + part, each ? dims : all.size(),
                                 zero_centered_norms);
    };
    stored.qk_norm = {weight("q_norm", q),
                      has_keys ? std::optional(weight("k_norm", k)) : std::nullopt, epsilon(), each,
                      style.normalizes_values};
  }
  if (style.has_sinks) stored.sinks = builder.parameters.declare(name + "sinks", {heads});
  return stored;
}

layers::Attention LlamaParts::attention(int index, const AttentionStyle& style,
                                        const layers::Attention* source) const {
  const layers::StoredAttention stored = stored_attention(index, style, source == nullptr);
  layers::AttentionOptions options = attention_options(index);
  options.scale = style.scale;
  options.softcap = style.softcap;
  return {builder, stored, options, source};
}

layers::Mlp LlamaParts::mlp(int index, const MlpStyle& style) const {
  return mlp(layer(index) + "mlp.", config.size_at("intermediate_size"), style);
}

layers::Mlp LlamaParts::mlp(const std::string& prefix, int width, const MlpStyle& style) const {
  const int hidden = frame.shape.hidden;
  const auto up = [&](const char* part, int first) {
    if (!style.is_fused) return linear(prefix + part, width, hidden, style.has_bias);
    return linear(prefix + "gate_up_proj", 2 * width, hidden, style.has_bias)
        .rows({first, first + width});
  };
  return {builder,
          {up("gate_proj", 0), up("up_proj", width)},
          activation(style.activation_key),
          linear(prefix + "down_proj", hidden, width, style.has_bias)};
}

int LlamaParts::expert_count() const {
  const char* key = config.find("num_experts")        ? "num_experts"
                    : config.find("n_routed_experts") ? "n_routed_experts"
                                                      : "num_local_experts";
  return static_cast<int>(config.at(key).integer(1, kernels::kMostExperts));
}

int LlamaParts::top_k() const {
  const int most = std::min(expert_count(), kernels::kMostChoices);
  constexpr const char* kKey = "num_experts_per_tok";
  return builder.note(kKey, static_cast<int>(config.at(kKey).integer(1, most)));
}

std::string LlamaParts::moe_prefix(int index) const {
  const std::string mixtral = layer(index) + "block_sparse_moe.";
  return builder.parameters.has_prefix(mixtral) ? mixtral : layer(index) + "mlp.";
}

std::vector<layers::StoredExpert> LlamaParts::experts(const std::string& prefix, int width) const {
  checkpoint::Parameters& parameters = builder.parameters;
  const int count = expert_count();
  const int hidden = frame.shape.hidden;
  const std::string ups = prefix + "experts.gate_up_proj";
  const std::string downs = prefix + "experts.down_proj";
  const bool is_numbered = parameters.has_prefix(prefix + "experts.0.w1.");

  std::vector<layers::StoredExpert> experts;
  for (int i = 0; i < count; ++i) {
    if (parameters.find(ups) != nullptr) {
      const auto stacked = [&](const std::string& name, int outputs, int inputs) -> StoredLinear {
        return {name, parameters.declare(name, {count, outputs, inputs}, {.stacked = true}).at(i)};
      };
      const StoredLinear both = stacked(ups, 2 * width, hidden);
      experts.push_back(
          {both.rows({0, width}), both.rows({width, 2 * width}), stacked(downs, hidden, width)});
    } else {
      const std::string own = concat(prefix, "experts.", i, ".");
      experts.push_back({linear(own + (is_numbered ? "w1" : "gate_proj"), width, hidden),
                         linear(own + (is_numbered ? "w3" : "up_proj"), width, hidden),
                         linear(own + (is_numbered ? "w2" : "down_proj"), hidden, width)});
    }
  }
  return experts;
}

layers::Moe LlamaParts::moe(int index, int width) const {
  const std::string prefix = moe_prefix(index);
  layers::Moe moe =
      sharded_experts(builder, linear(prefix + "gate", expert_count(), frame.shape.hidden),
                      experts(prefix, width), top_k());
  moe.options.activation = activation("hidden_act");
  return moe;
}

}  // namespace fulmen::models

// Qwen3.5 and later, and Qwen3-Next before them: Gated DeltaNet in three layers of four, and in the
// fourth attention with a gate on its result. For text, their multimodal RoPE is the plain one.
#include "layers/gated_delta.h"
#include "models/drafters/mtp.h"
#include "models/llama.h"

namespace fulmen::models {
namespace {

using layers::StoredLinear;

/// Qwen3-Next stores the projections joined, with all of one key head's rows together.
void declare_by_key_head(const LlamaParts& parts, const std::string& name,
                         layers::StoredGatedDelta& layer) {
  const int hidden = parts.frame.shape.hidden;
  const int group = layer.value_heads / layer.key_heads;
  const int key = layer.key_dim;
  const int values = group * layer.value_dim;
  const int period = 2 * key + 2 * values;
  const StoredLinear all = parts.linear(name + "in_proj_qkvz", layer.key_heads * period, hidden);
  layer.q = all.runs({0, key}, period);
  layer.k = all.runs({key, 2 * key}, period);
  layer.v = all.runs({2 * key, 2 * key + values}, period);
  layer.out_gate = all.runs({2 * key + values, period}, period);
  const StoredLinear gates = parts.linear(name + "in_proj_ba", 2 * layer.value_heads, hidden);
  layer.beta = gates.runs({0, group}, 2 * group);
  layer.decay = gates.runs({group, 2 * group}, 2 * group);
}

void declare_apart(const LlamaParts& parts, const std::string& name,
                   layers::StoredGatedDelta& layer) {
  const int hidden = parts.frame.shape.hidden;
  const int keys = layer.key_heads * layer.key_dim;
  const int values = layer.value_heads * layer.value_dim;
  const StoredLinear qkv = parts.linear(name + "in_proj_qkv", 2 * keys + values, hidden);
  layer.q = {qkv.rows({0, keys})};
  layer.k = {qkv.rows({keys, 2 * keys})};
  layer.v = {qkv.rows({2 * keys, 2 * keys + values})};
  layer.out_gate = {parts.linear(name + "in_proj_z", values, hidden)};
  layer.beta = {parts.linear(name + "in_proj_b", layer.value_heads, hidden)};
  layer.decay = {parts.linear(name + "in_proj_a", layer.value_heads, hidden)};
}

layers::GatedDelta gated_delta(const LlamaParts& parts, int index) {
  const Json& config = parts.config;
  checkpoint::Parameters& parameters = parts.builder.parameters;
  const auto size = [&](const char* key, int least, int most) {
    return static_cast<int>(config.at(key).integer(least, most));
  };
  if (const auto activation = config.find("hidden_act")) activation->one_of({"silu", "swish"});
  layers::StoredGatedDelta layer;
  layer.key_heads =
      parts.builder.note("linear_num_key_heads", size("linear_num_key_heads", 1, 1 << 12));
  layer.value_heads = size("linear_num_value_heads", 1, 1 << 12);
  layer.key_dim = size("linear_key_head_dim", 1, 256);
  layer.value_dim = size("linear_value_head_dim", 1, 1 << 10);
  if (layer.value_heads % layer.key_heads != 0) {
    config.at("linear_num_value_heads")
        .reject("a multiple of linear_num_key_heads, ", layer.key_heads);
  }

  const std::string name = parts.layer(index) + "linear_attn.";
  const int values = layer.value_heads * layer.value_dim;
  const int channels = 2 * layer.key_heads * layer.key_dim + values;
  const bool is_joined = parameters.has_prefix(name + "in_proj_qkvz.") ||
                         config.at("model_type").text() == "qwen3_next";
  (is_joined ? declare_by_key_head : declare_apart)(parts, name, layer);
  layer.convolution = parameters.declare(name + "conv1d.weight",
                                         {channels, 1, size("linear_conv_kernel_dim", 2, 4)},
                                         {.random = {.deviation = 0.5F}});
  layer.log_rate = parameters.declare(name + "A_log", {layer.value_heads});
  layer.decay_bias = parameters.declare(name + "dt_bias", {layer.value_heads});
  layer.norm =
      Norm::rms(parts.builder, declare_norm_weight(parts.builder, name + "norm", layer.value_dim),
                parts.epsilon());
  layer.out = parts.linear(name + "out_proj", parts.frame.shape.hidden, values);
  return {parts.builder, layer};
}

/// Sets the norms and RoPE, and gives the style of the layers with full attention.
AttentionStyle set_style(LlamaParts& parts) {
  parts.zero_centered_norms = true;
  parts.use_rope({.partial = 0.25});
  AttentionStyle style = biased_attention(parts.config, QkNorm::kEachHead);
  style.is_gated = true;
  return style;
}

template <bool kHasExperts>
ModelPtr hybrid(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  const AttentionStyle style = set_style(parts);
  const auto mixer = [&](int i) -> Sublayer {
    const std::optional<Json> type = parts.item_for_layer("layer_types", i);
    const bool is_full =
        type ? type->one_of({"full_attention", "linear_attention"}) == "full_attention"
             : (i + 1) % config.size_or("full_attention_interval", 4) == 0;
    return is_full ? Sublayer(parts.attention(i, style)) : gated_delta(parts, i);
  };
  const SublayerAt plain = [&](int i) { return parts.mlp(i); };
  ModelPtr model =
      llama_like(parts, mixer, kHasExperts ? qwen_mlp_with_shared_expert(parts) : plain);
  if (builder.caches.empty())
    config.at("num_hidden_layers").reject("enough for one layer of full attention");
  return model;
}

template <bool kHasExperts>
DrafterPtr hybrid_mtp(const Json& config, Builder& builder, const Model& target) {
  LlamaParts parts = mtp_parts(config, builder, target, "mtp.");
  const AttentionStyle style = set_style(parts);
  return mtp(parts,
             {.embedding_norm = "mtp.pre_fc_norm_embedding",
              .hidden_norm = "mtp.pre_fc_norm_hidden",
              .projection = "mtp.fc",
              .final_norm = "mtp.norm"},
             drafter_attention(parts, 0, style),
             kHasExperts ? qwen_mlp_with_shared_expert(parts)(0) : parts.mlp(0));
}

}  // namespace

std::vector<Family> qwen3_5_families() {
  const std::string all = R"(
    "head_dim": 256, "max_position_embeddings": 32768, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,)";
  const std::string experts = all + R"("num_key_value_heads": 2, "norm_topk_prob": true)";
  return {{"qwen3_5_text", hybrid<false>, all + R"("num_key_value_heads": 4)", false,
           hybrid_mtp<false>},
          {"qwen3_5_moe_text", hybrid<true>, experts, false, hybrid_mtp<true>},
          {"qwen3_next", hybrid<true>, experts, false, hybrid_mtp<true>}};
}

}  // namespace fulmen::models

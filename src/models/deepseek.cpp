// DeepSeek-V3: latent attention, and experts that are chosen by sigmoid scores, within the best
// groups, beside a shared one. GLM-4.7-Flash is the same at other sizes. GLM-4.5 has those experts
// and plain attention, and MiniMax-M2 only the scores.
#include <cmath>

#include "kernels/params/routing.h"
#include "kernels/params/score_mod.h"
#include "layers/mla.h"
#include "models/drafters/mtp.h"
#include "models/llama.h"

namespace fulmen::models {
namespace {

/// `bias` names the tensor that is added to the scores only for choosing.
layers::Moe sigmoid_moe(const LlamaParts& parts, int layer, int width, const char* bias,
                        SigmoidRouting routing = {}) {
  if (const auto scores = parts.config.find("scoring_func")) scores->one_of({"sigmoid"});
  checkpoint::Parameters& parameters = parts.builder.parameters;
  layers::Moe moe = parts.moe(layer, width);
  const checkpoint::Declaration buffer{.random = checkpoint::kBias.random, .is_buffer = true};
  routing.bias = parameters.vector(
      {parameters.declare(parts.moe_prefix(layer) + bias, {parts.expert_count()}, buffer)},
      DType::kFloat32);
  moe.options.sigmoid = routing;
  return moe;
}

SigmoidRouting grouped_routing(const LlamaParts& parts) {
  const Json& config = parts.config;
  if (const auto method = config.find("topk_method")) method->one_of({"noaux_tc"});
  const int experts = parts.expert_count();
  const auto groups = static_cast<int>(config.at("n_group").integer(1, kernels::kMostGroups));
  if (experts % groups != 0 || (groups > 1 && experts == groups)) {
    config.at("n_group").reject("a number that parts ", experts,
                                " experts into equal groups of 2 or more");
  }
  const int fewest = kernels::ceil_div(parts.top_k(), experts / groups);
  const auto top_groups = static_cast<int>(config.at("topk_group").integer(fewest, groups));
  const auto scale = static_cast<float>(config.at("routed_scaling_factor").positive());
  return {.groups = parts.builder.note("n_group", groups),
          .top_groups = parts.builder.note("topk_group", top_groups),
          .scale = parts.builder.note("routed_scaling_factor", scale)};
}

/// The first `dense_layers` have a plain MLP, unless `mlp_layer_types` says which do.
SublayerAt deepseek_mlp(const LlamaParts& parts, int dense_layers) {
  const Json& config = parts.config;
  if (config.size_or("moe_layer_freq", 1) != 1) config.at("moe_layer_freq").reject(1);
  return [&parts, &config, dense_layers](int i) -> Sublayer {
    const std::optional<Json> type = parts.item_for_layer("mlp_layer_types", i);
    if (type ? type->one_of({"dense", "sparse"}) == "dense" : i < dense_layers) return parts.mlp(i);
    const int width = config.size_at("moe_intermediate_size");
    layers::Moe moe =
        sigmoid_moe(parts, i, width, "gate.e_score_correction_bias", grouped_routing(parts));
    moe.options.renormalize =
        parts.builder.note("norm_topk_prob", config.boolean_or("norm_topk_prob", false));
    const auto shared = config.at("n_shared_experts").integer(1, checkpoint::kLargestSize / width);
    moe.shared_expert =
        parts.mlp(parts.moe_prefix(i) + "shared_experts.", static_cast<int>(shared) * width);
    return moe;
  };
}

/// With a scaled RoPE, the scores grow as YaRN has them.
double score_scale(const Json& config, int dims) {
  const std::optional<Json> rope = layers::rope_settings(config);
  const std::optional<Json> rate =
      rope && rope->find("factor") ? rope->find("mscale_all_dim") : std::nullopt;
  const double growth =
      rope && rate ? layers::yarn_mscale(rope->at("factor").positive(), rate->number()) : 1;
  return growth * growth / std::sqrt(dims);
}

layers::StoredMla stored_mla(const LlamaParts& parts, int layer) {
  const Json& config = parts.config;
  const auto up_to = [&](const char* key, int most) {
    return static_cast<int>(config.at(key).integer(1, most));
  };
  const int hidden = parts.frame.shape.hidden;
  const int heads = up_to("num_attention_heads", 1 << 12);
  const int plain = up_to("qk_nope_head_dim", 1 << 10);
  const int value = up_to("v_head_dim", 1 << 10);
  const int latent = up_to("kv_lora_rank", kernels::kMaxWideHeadDim);
  const int rotated = up_to("qk_rope_head_dim", kernels::kMaxWideKeyDim - latent);
  const int q_latent = config.size_or("q_lora_rank", 0);
  const bool bias = config.boolean_or("attention_bias", false);

  const std::string name = parts.layer(layer) + "self_attn.";
  const auto norm = [&](const char* part, int size) {  // These two don't follow rms_norm_eps.
    return Norm::rms(parts.builder, declare_norm_weight(parts.builder, name + part, size), 1e-6F);
  };
  const bool has_latent = q_latent > 0;
  return {.heads = heads,
          .plain_dim = plain,
          .rope_dim = rotated,
          .value_dim = value,
          .q_down = has_latent
                        ? std::optional(parts.linear(name + "q_a_proj", q_latent, hidden, bias))
                        : std::nullopt,
          .q_norm = has_latent ? std::optional(norm("q_a_layernorm", q_latent)) : std::nullopt,
          .q_up = parts.linear(name + (has_latent ? "q_b_proj" : "q_proj"),
                               heads * (plain + rotated), has_latent ? q_latent : hidden),
          .kv_down = parts.linear(name + "kv_a_proj_with_mqa", latent + rotated, hidden, bias),
          .kv_norm = norm("kv_a_layernorm", latent),
          .kv_up = parts.linear(name + "kv_b_proj", heads * (plain + value), latent),
          .out = parts.linear(name + "o_proj", hidden, heads * value, bias)};
}

layers::Mla latent_attention(const LlamaParts& parts, int layer, const layers::StoredMla& stored) {
  layers::AttentionOptions options = parts.attention_options(layer);
  options.scale = static_cast<float>(score_scale(parts.config, stored.plain_dim + stored.rope_dim));
  parts.builder.note("the scale of the scores (see mscale_all_dim)", options.scale);
  return {parts.builder, stored, options};
}

void use_latent_rope(LlamaParts& parts) {
  const Json& config = parts.config;
  const Json rotated = config.at("qk_rope_head_dim");
  const auto dims = static_cast<int>(rotated.integer(2, kernels::kMaxWideKeyDim));
  if (dims % 2 != 0) rotated.reject("an even number");
  parts.use_rope({.interleaved = config.boolean_or("rope_interleave", false)}, dims);
}

/// Sets RoPE too.
AttentionStyle set_glm_style(LlamaParts& parts) {
  const Json& config = parts.config;
  parts.use_rope({.partial = 0.5});
  return {.qkv_bias = config.boolean_or("attention_bias", false),
          .qk_norm = config.boolean_or("use_qk_norm", false) ? QkNorm::kEachHead : QkNorm::kNone};
}

ModelPtr deepseek(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  use_latent_rope(parts);
  return llama_like(
      parts, [&](int i) { return latent_attention(parts, i, stored_mla(parts, i)); },
      deepseek_mlp(parts, config.count_or("first_k_dense_replace", 1)));
}

ModelPtr glm4_moe(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  const AttentionStyle style = set_glm_style(parts);
  return llama_like(parts, style, deepseek_mlp(parts, config.count_or("first_k_dense_replace", 1)));
}

DrafterAttention next_latent_attention(LlamaParts& parts) {
  use_latent_rope(parts);
  const layers::StoredMla stored = stored_mla(parts, 0);
  const layers::Mla attention = latent_attention(parts, 0, stored);
  return {attention, layers::LatentWriter(parts.builder, stored, attention.cached())};
}

DrafterAttention next_glm_attention(LlamaParts& parts) {
  const AttentionStyle style = set_glm_style(parts);
  return drafter_attention(parts, 0, style);
}

/// It is stored as one more layer, which has experts, and copies of the embedding and the head.
template <DrafterAttention (*kAttention)(LlamaParts&)>
DrafterPtr next_layer(const Json& given, Builder& builder, const Model& target) {
  const Json config = given.with_overrides(Json::parse(R"({"mlp_layer_types": null})", ""));
  const std::string name = concat(target.shape().root, "layers.", target.shape().layers, ".");
  LlamaParts parts = mtp_parts(config, builder, target, name);
  parts.first_layer = name;
  for (const char* copy : {"embed_tokens.", "shared_head.head."})
    builder.parameters.skip(name + copy);
  const DrafterAttention attention = kAttention(parts);
  return mtp(parts,
             {.embedding_norm = name + "enorm",
              .hidden_norm = name + "hnorm",
              .projection = name + "eh_proj",
              .final_norm = name + "shared_head.norm"},
             attention, deepseek_mlp(parts, 0)(0));
}

ModelPtr minimax_m2(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  const int head_dim = config.size_at("head_dim");
  parts.use_rope(
      {.theta = 5e6, .partial = 1.0 * config.size_or("rotary_dim", head_dim) / head_dim});
  return llama_like(parts, {.qk_norm = QkNorm::kAllHeads}, [&](int i) {
    return sigmoid_moe(parts, i, config.size_at("intermediate_size"), "e_score_correction_bias");
  });
}

}  // namespace

std::vector<Family> deepseek_families() {
  const std::string experts =
      R"("n_shared_experts": 1, "norm_topk_prob": true, "num_mtp_layers": 1,)";
  const std::string glm = experts + R"("n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5,)";
  return {{"deepseek_v3", deepseek, experts + R"(
            "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
            "q_lora_rank": 1536, "rope_interleave": true, "max_position_embeddings": 4096)",
           false, next_layer<next_latent_attention>},
          {"glm4_moe", glm4_moe, glm + R"(
            "routed_scaling_factor": 1, "num_key_value_heads": 8, "max_position_embeddings": 131072)",
           false, next_layer<next_glm_attention>},
          {"glm4_moe_lite", deepseek, glm + R"(
            "routed_scaling_factor": 1.8, "q_lora_rank": 768, "rope_interleave": true,
            "max_position_embeddings": 202752)",
           false, next_layer<next_latent_attention>},
          {"minimax_m2", minimax_m2, R"(
            "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 196608)"}};
}

}  // namespace fulmen::models

// Llama 2 and 3, and SmolLM2: RMSNorm, RoPE, grouped heads, SwiGLU. Granite multiplies four things
// by constants, Phi-3 stores its projections joined, and SmolLM3 leaves RoPE out of some layers.
#include "models/llama.h"

namespace fulmen::models {
namespace {

class Llama : public Model {
 public:
  Llama(const LlamaParts& parts, const SublayerAt& attention, const SublayerAt& mlp,
        float update_scale)
      : Model(parts.frame), final_norm_(parts.final_norm()), update_scale_(update_scale) {
    for (int i = 0; i < shape().layers; ++i) blocks_.push_back({parts, i, attention(i), mlp(i)});
  }

  TensorView body(Pass& pass, Residual& stream) const override {
    stream.set_update_scale(update_scale_);
    for (const LlamaBlock& block : blocks_) {
      stream.mark_layer();
      block(pass, stream);
    }
    stream.mark_layer();
    return final_norm_(stream).values;
  }

 private:
  std::vector<LlamaBlock> blocks_;
  Norm final_norm_;
  float update_scale_;
};

SublayerAt biased_mlp(const LlamaParts& parts) {
  return
      [&](int i) { return parts.mlp(i, {.has_bias = parts.config.boolean_or("mlp_bias", false)}); };
}

ModelPtr llama(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope();
  return llama_like(parts, biased_attention(config), biased_mlp(parts));
}

ModelPtr granite(const Json& config, Builder& builder) {
  const auto factor = [&](const char* key) {
    return builder.note(key, static_cast<float>(config.positive_or(key, 1)));
  };
  LlamaParts parts(config, builder);
  parts.use_rope();
  parts.frame.embedding.scale = factor("embedding_multiplier");
  parts.frame.head.scale = 1 / factor("logits_scaling");
  AttentionStyle style = biased_attention(config);
  style.scale = factor("attention_multiplier");
  return llama_like(
      parts, [&](int i) { return parts.attention(i, style); }, biased_mlp(parts),
      factor("residual_multiplier"));
}

ModelPtr phi3(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope({.partial = 1, .yarn_is_longrope = true});
  parts.use_window();
  return llama_like(parts, {.is_fused = true},
                    [&](int i) { return parts.mlp(i, {.is_fused = true}); });
}

ModelPtr smollm3(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope({.theta = 2e6});
  for (int i = 0; i < parts.frame.shape.layers; ++i) {
    const std::optional<Json> rotates = parts.item_for_layer("no_rope_layers", i);  // 1 is RoPE.
    if (rotates ? rotates->integer(0, 1) == 0
                : (i + 1) % config.size_or("no_rope_layer_interval", 4) == 0) {
      parts.layer_options[i].rope.reset();
    }
  }
  const bool slides = config.boolean_or("use_sliding_window", false);
  parts.use_windows([&](int i) { return slides && !parts.layer_options[i].rope; });
  return llama_like(parts, biased_attention(config), biased_mlp(parts));
}

}  // namespace

LlamaBlock::LlamaBlock(const LlamaParts& parts, int index, Sublayer attention, Sublayer mlp)
    : attention_norm(parts.norm(parts.layer(index) + "input_layernorm")),
      attention(std::move(attention)),
      mlp_norm(parts.norm(parts.layer(index) + "post_attention_layernorm")),
      mlp(std::move(mlp)) {}

ModelPtr llama_like(const LlamaParts& parts, const SublayerAt& attention, const SublayerAt& mlp,
                    float update_scale) {
  return std::make_unique<Llama>(parts, attention, mlp, update_scale);
}

ModelPtr llama_like(const LlamaParts& parts, const AttentionStyle& style, const SublayerAt& mlp) {
  const SublayerAt plain = [&](int i) { return parts.mlp(i); };
  return llama_like(
      parts, [&](int i) { return parts.attention(i, style); }, mlp ? mlp : plain);
}

std::vector<Family> llama_families() {
  return {{"granite", granite},
          {"llama", llama},
          {"phi3", phi3, R"(
            "rms_norm_eps": 1e-5, "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096)"},
          {"smollm3", smollm3, R"(
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": true)"}};
}

}  // namespace fulmen::models

// Gemma 2 and 3: a norm before and after each sublayer, windows in most layers, GeGLU and a scaled
// embedding. Gemma 2 caps its scores and its logits. Gemma 3 normalises q and k instead, and has a
// RoPE for each type of layer. GLM-4 has the same body, with Llama's parts.
#include "models/gemma.h"

#include <array>
#include <cmath>

#include "models/registry.h"

namespace fulmen::models {
namespace {

/// A layer's norms, in the order in which they run.
using NormNames = std::array<const char*, 4>;

class Gemma : public Model {
 public:
  Gemma(const LlamaParts& parts, const NormNames& names, const AttentionStyle& attention,
        const MlpStyle& mlp)
      : Model(parts.frame), final_norm_(parts.final_norm()) {
    for (int i = 0; i < shape().layers; ++i) {
      const auto norm = [&](int place) { return parts.norm(parts.layer(i) + names[place]); };
      blocks_.push_back(
          {norm(0), parts.attention(i, attention), norm(1), norm(2), parts.mlp(i, mlp), norm(3)});
    }
  }

  TensorView body(Pass& pass, Residual& stream) const override {
    for (const GemmaBlock& block : blocks_) {
      stream.mark_layer();
      stream += block.after_attention(pass, block.attention(pass, block.before_attention(stream)));
      stream += block.after_mlp(pass, block.mlp(pass, block.before_mlp(stream)));
    }
    stream.mark_layer();
    return final_norm_(stream).values;
  }

 private:
  std::vector<GemmaBlock> blocks_;
  Norm final_norm_;
};

std::optional<float> cap_at(const LlamaParts& parts, const char* key) {
  std::optional<float> cap;
  if (const std::optional<Json> given = parts.config.find(key))
    cap = static_cast<float>(given->positive());
  return parts.builder.note(key, cap);
}

ModelPtr gemma(LlamaParts& parts, QkNorm qk_norm) {
  const Json& config = parts.config;
  parts.zero_centered_norms = true;
  set_gemma_frame(parts);
  AttentionStyle attention = biased_attention(config, qk_norm);
  const double scalar =
      parts.builder.note("query_pre_attn_scalar", config.at("query_pre_attn_scalar").positive());
  attention.scale = static_cast<float>(1 / std::sqrt(scalar));
  attention.softcap = cap_at(parts, "attn_logit_softcapping");
  return std::make_unique<Gemma>(
      parts,
      NormNames{"input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm",
                "post_feedforward_layernorm"},
      attention, kGemmaMlp);
}

ModelPtr gemma2(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope();
  parts.use_windows([](int i) { return i % 2 == 0; });
  return gemma(parts, QkNorm::kNone);
}

ModelPtr gemma3(const Json& config, Builder& builder) {
  if (const std::optional<Json> cap = config.find("attn_logit_softcapping")) {
    cap->reject("null in this family, where transformers ignores it and vLLM applies it");
  }
  LlamaParts parts(config, builder);
  const int period = config.size_or("sliding_window_pattern", 6);
  parts.use_layer_types([period](int i) { return (i + 1) % period != 0; }, 1e6,
                        config.positive_or("rope_local_base_freq", 1e4));
  return gemma(parts, QkNorm::kEachHead);
}

ModelPtr glm4(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope({.partial = 0.5, .interleaved = true});
  return std::make_unique<Gemma>(
      parts,
      NormNames{"input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm",
                "post_mlp_layernorm"},
      AttentionStyle{.qkv_bias = config.boolean_or("attention_bias", true)},
      MlpStyle{.is_fused = true});
}

}  // namespace

float embedding_scale(const Builder& builder, int width) {
  const DType dtype = builder.parameters.options().dtype;
  const int digits = dtype == DType::kBFloat16 ? 8 : dtype == DType::kFloat16 ? 11 : 24;
  int exponent = 0;
  const double fraction = std::frexp(std::sqrt(width), &exponent);
  return static_cast<float>(
      std::ldexp(std::nearbyint(std::ldexp(fraction, digits)), exponent - digits));
}

void set_gemma_frame(LlamaParts& parts) {
  parts.frame.embedding.scale = embedding_scale(parts.builder, parts.frame.shape.hidden);
  parts.frame.head.softcap = cap_at(parts, "final_logit_softcapping");
}

std::vector<Family> gemma_families() {
  const std::string both = kGemmaDefaults + std::string(R"(
    "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096,)");
  return {
      {"gemma2", gemma2, both + R"(
            "vocab_size": 256000, "max_position_embeddings": 8192,
            "final_logit_softcapping": 30, "attn_logit_softcapping": 50)"},
      {"gemma3_text", gemma3, both + R"("vocab_size": 262208, "max_position_embeddings": 131072)"},
      {"glm4", glm4, R"(
            "head_dim": 128, "num_key_value_heads": 2, "max_position_embeddings": 131072,
            "rms_norm_eps": 1.5625e-7)"}};
}

}  // namespace fulmen::models

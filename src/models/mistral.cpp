// Mistral is Llama with a sliding window, which Ministral has in some layers only. Mixtral has
// experts, and Ministral 3 scales its queries up at late positions.
#include "models/llama.h"

namespace fulmen::models {
namespace {

/// AutoConfig takes a Mistral with `layer_types` for a Ministral.
ModelPtr mistral(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope();
  parts.use_windows();
  return llama_like(parts, {});
}

ModelPtr mixtral(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope({.theta = 1e6});
  parts.use_window();
  return llama_like(parts, AttentionStyle{},
                    [&](int i) { return parts.moe(i, config.size_at("intermediate_size")); });
}

ModelPtr ministral3(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope({.scales_queries = true});
  parts.use_window();
  return llama_like(parts, {});
}

}  // namespace

std::vector<Family> mistral_families() {
  const std::string both = R"("max_position_embeddings": 131072, "num_key_value_heads": 8,)";
  return {{"ministral", mistral, both + R"("sliding_window": 4096)"},
          {"ministral3", ministral3, R"(
            "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
                                "original_max_position_embeddings": 16384, "mscale": 1,
                                "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})"},
          {"mistral", mistral, both + R"("sliding_window": 4096)"},
          {"mixtral", mixtral, both + R"("rms_norm_eps": 1e-5)"}};
}

}  // namespace fulmen::models

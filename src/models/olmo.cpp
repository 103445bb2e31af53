// OLMo 2: a norm after each sublayer and none before, and norms of q and k over all their heads.
// OLMo 3 adds windows, and scales RoPE only in the layers that have none.
#include "models/llama_parts.h"
#include "models/registry.h"

namespace fulmen::models {
namespace {

class Olmo : public Model {
 public:
  explicit Olmo(const LlamaParts& parts) : Model(parts.frame), final_norm_(parts.final_norm()) {
    for (int i = 0; i < shape().layers; ++i) {
      blocks_.push_back({parts.attention(i, biased_attention(parts.config, QkNorm::kAllHeads)),
                         parts.norm(parts.layer(i) + "post_attention_layernorm"), parts.mlp(i),
                         parts.norm(parts.layer(i) + "post_feedforward_layernorm")});
    }
  }

  TensorView body(Pass& pass, Residual& stream) const override {
    for (const Block& block : blocks_) {
      stream.mark_layer();
      stream += block.attention_norm(pass, block.attention(pass, stream.read()));
      stream += block.mlp_norm(pass, block.mlp(pass, stream.read()));
    }
    stream.mark_layer();
    return final_norm_(stream).values;
  }

 private:
  struct Block {
    layers::Attention attention;
    Norm attention_norm;
    layers::Mlp mlp;
    Norm mlp_norm;
  };

  std::vector<Block> blocks_;
  Norm final_norm_;
};

ModelPtr olmo2(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope();
  return std::make_unique<Olmo>(parts);
}

ModelPtr olmo3(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_layer_types([](int i) { return (i + 1) % 4 != 0; },
                        config.positive_or("rope_theta", 5e5));
  return std::make_unique<Olmo>(parts);
}

}  // namespace

std::vector<Family> olmo_families() {
  return {{"olmo2", olmo2, R"("rms_norm_eps": 1e-5)"},
          {"olmo3", olmo3, R"("rms_norm_eps": 1e-5, "sliding_window": 4096)"}};
}

}  // namespace fulmen::models

// Llama's body, which most families share: a norm before each sublayer.
#pragma once

#include "models/llama_parts.h"
#include "models/registry.h"

namespace fulmen::models {

struct LlamaBlock {
  Norm attention_norm;
  Sublayer attention;
  Norm mlp_norm;
  Sublayer mlp;

  /// Declares the two norms of the layer `index`.
  LlamaBlock(const LlamaParts& parts, int index, Sublayer attention, Sublayer mlp);

  void operator()(Pass& pass, Residual& stream) const {
    (*this)(pass, stream, attention_norm(stream));
  }
  /// Where attention has another input.
  void operator()(Pass& pass, Residual& stream, const Input& x) const {
    stream += attention(pass, x);
    stream += mlp(pass, mlp_norm(stream));
  }
};

/// `update_scale` multiplies what each sublayer adds to the stream.
ModelPtr llama_like(const LlamaParts& parts, const SublayerAt& attention, const SublayerAt& mlp,
                    float update_scale = 1);
/// With one style of attention, and by default a plain MLP in every layer.
ModelPtr llama_like(const LlamaParts& parts, const AttentionStyle& style,
                    const SublayerAt& mlp = {});

/// Qwen2-MoE's layers of experts, which Qwen's hybrids have too.
SublayerAt qwen_mlp_with_shared_expert(const LlamaParts& parts);

}  // namespace fulmen::models

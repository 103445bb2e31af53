// What all of Gemma's generations share.
#pragma once

#include "models/llama_parts.h"

namespace fulmen::models {

inline constexpr MlpStyle kGemmaMlp{.activation_key = "hidden_activation"};

/// As in Family, with a comma at the end.
inline constexpr const char* kGemmaDefaults = R"(
    "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256, "num_attention_heads": 8,
    "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,)";

/// A layer with a norm before and after each sublayer.
struct GemmaBlock {
  Norm before_attention;
  layers::Attention attention;
  Norm after_attention;
  Norm before_mlp;
  layers::Mlp mlp;
  Norm after_mlp;
};

/// The root of `width`, rounded to the model's dtype as it was in training.
float embedding_scale(const Builder& builder, int width);

/// Scales the embedding, and caps the logits.
void set_gemma_frame(LlamaParts& parts);

}  // namespace fulmen::models

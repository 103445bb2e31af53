// The model families. Each reads config.json and takes its tensors from the weights.
#pragma once

#include "checkpoint/json.h"
#include "models/model.h"
#include "models/weights.h"

namespace fulmen::models {

using Loader = Model (*)(const checkpoint::Json& config, Weights& weights);

/// By `model_type`. Throws for an unknown family and for a quantised checkpoint.
Loader loader_for(const checkpoint::Json& config);

Model load_codegen(const checkpoint::Json& config, Weights& weights);
Model load_gpt2(const checkpoint::Json& config, Weights& weights);
Model load_llama(const checkpoint::Json& config, Weights& weights);
Model load_mistral(const checkpoint::Json& config, Weights& weights);
Model load_qwen2(const checkpoint::Json& config, Weights& weights);
Model load_qwen3(const checkpoint::Json& config, Weights& weights);

/// How a family differs from Llama.
struct LlamaTraits {
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  /// For a config.json that gives none. Empty means the hidden size over the heads.
  std::optional<int> head_dim = std::nullopt;
};

Model load_llama_like(const checkpoint::Json& config, Weights& weights, const LlamaTraits& traits);

/// Gives `sliding_window` to the layers that `layer_types` marks, or without that list to those
/// from `first_layer` on.
void set_windows(const checkpoint::Json& config, int first_layer, Model& model);

}  // namespace fulmen::models

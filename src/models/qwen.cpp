// Qwen2 is Llama with biases on q, k and v. Qwen3 drops them, and normalises each head of q and k.
#include "models/families.h"
#include "models/parts.h"

namespace fulmen::models {
namespace {

Model load_qwen(const Json& config, Weights& weights, const LlamaTraits& traits) {
  Model model = load_llama_like(config, weights, traits);
  if (config.boolean_or("use_sliding_window", false)) {
    const std::optional<Json> first = config.find("max_window_layers");
    set_windows(config, first ? static_cast<int>(first->integer(0, kLargestSize)) : 28, model);
  }
  return model;
}

}  // namespace

Model load_qwen2(const Json& config, Weights& weights) {
  return load_qwen(config, weights, {.qkv_bias = true});
}

Model load_qwen3(const Json& config, Weights& weights) {
  const bool bias = config.boolean_or("attention_bias", false);
  return load_qwen(config, weights,
                   {.qkv_bias = bias, .out_bias = bias, .head_norms = true, .head_dim = 128});
}

}  // namespace fulmen::models

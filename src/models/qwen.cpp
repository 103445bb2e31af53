// Qwen2 is Llama with biases on q, k and v. Qwen3 drops them, and normalises each head of q and k.
// Both come with experts too, in some of their layers or all.
#include <algorithm>

#include "models/llama.h"

namespace fulmen::models {
namespace {

/// `slides` is given a layer and `max_window_layers`.
LlamaParts qwen_parts(const Json& config, Builder& builder, bool (*slides)(int, int)) {
  LlamaParts parts(config, builder);
  parts.use_rope();
  if (config.boolean_or("use_sliding_window", false)) {
    parts.use_windows([&](int i) { return slides(i, config.count_or("max_window_layers", 28)); });
    return parts;
  }
  // transformers would fail on a layer that slides, or give it a window of no keys.
  for (int i = 0; i < parts.frame.shape.layers; ++i) {
    const std::optional<Json> type = parts.item_for_layer("layer_types", i);
    if (type && type->text() != "full_attention")
      type->reject(R"("full_attention", as use_sliding_window is false)");
  }
  return parts;
}

bool is_late(int layer, int first) { return layer >= first; }

bool has_experts(const Json& config, int layer) {
  const std::optional<Json> dense = config.find("mlp_only_layers");
  const auto is_this = [layer](const Json& item) {
    return item.integer(0, checkpoint::kLargestSize) == layer;
  };
  if (dense && std::ranges::any_of(dense->items(), is_this)) return false;
  return (layer + 1) % config.size_or("decoder_sparse_step", 1) == 0;
}

layers::Moe qwen_moe(const LlamaParts& parts, int layer) {
  layers::Moe moe = parts.moe(layer, parts.config.size_at("moe_intermediate_size"));
  moe.options.renormalize =
      parts.builder.note("norm_topk_prob", parts.config.boolean_or("norm_topk_prob", false));
  return moe;
}

ModelPtr qwen2(const Json& config, Builder& builder) {
  return llama_like(qwen_parts(config, builder, is_late), {.qkv_bias = true});
}

ModelPtr qwen2_moe(const Json& config, Builder& builder) {
  const LlamaParts parts =
      qwen_parts(config, builder, [](int layer, int end) { return layer % 2 == 0 && layer < end; });
  return llama_like(parts, {.qkv_bias = config.boolean_or("qkv_bias", true)},
                    qwen_mlp_with_shared_expert(parts));
}

ModelPtr qwen3(const Json& config, Builder& builder) {
  return llama_like(qwen_parts(config, builder, is_late),
                    biased_attention(config, QkNorm::kEachHead));
}

ModelPtr qwen3_moe(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope();
  if (config.boolean_or("use_sliding_window", false)) parts.use_window();
  return llama_like(parts, biased_attention(config, QkNorm::kEachHead), [&](int i) {
    return has_experts(config, i) ? Sublayer(qwen_moe(parts, i)) : parts.mlp(i);
  });
}

}  // namespace

SublayerAt qwen_mlp_with_shared_expert(const LlamaParts& parts) {
  return [&parts](int i) -> Sublayer {
    if (!has_experts(parts.config, i)) return parts.mlp(i);
    const std::string shared = parts.moe_prefix(i) + "shared_expert";
    layers::Moe moe = qwen_moe(parts, i);
    moe.shared_expert =
        parts.mlp(shared + ".", parts.config.size_at("shared_expert_intermediate_size"));
    moe.shared_gate = layers::Linear::gate(
        parts.builder, {parts.linear(shared + "_gate", 1, parts.frame.shape.hidden)});
    return moe;
  };
}

std::vector<Family> qwen_families() {
  const std::string all = R"("max_position_embeddings": 32768, "sliding_window": 4096)";
  return {{"qwen2", qwen2, all},
          {"qwen2_moe", qwen2_moe, all},
          {"qwen3", qwen3, all + R"(, "head_dim": 128)"},
          {"qwen3_moe", qwen3_moe, all}};
}

}  // namespace fulmen::models

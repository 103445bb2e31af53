// gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped SwiGLU.
// Their gate and up projections are interleaved, and stored as [E, K, N], or else in MXFP4 as
// [E, N, K].
#include "models/llama.h"

namespace fulmen::models {
namespace {

using layers::StoredLinear;

StoredLinear expert_layer(checkpoint::Parameters& parameters, const std::string& name, int experts,
                          int index, int outputs, int inputs) {
  const auto own = [&](const char* suffix, checkpoint::Shape shape,
                       checkpoint::Declaration how = {}) {
    shape.insert(shape.begin(), experts);
    how.stacked = true;
    return parameters.declare(name + suffix, shape, std::move(how)).at(index);
  };
  const checkpoint::Slice bias = own("_bias", {outputs}, checkpoint::kBias);
  if (!parameters.options().stored || parameters.find(name + "_blocks") == nullptr) {
    return {name, own("", {inputs, outputs}).transposed(), bias};
  }
  const int blocks = checkpoint::count_blocks(name, inputs, WeightFormat::kMxfp4);
  return {.name = name,
          .values = own("_blocks", {outputs, blocks, inputs / 2 / blocks}, {DType::kUInt8}),
          .bias = bias,
          .format = WeightFormat::kMxfp4,
          .block_scales = own("_scales", {outputs, blocks}, {DType::kUInt8})};
}

layers::Moe gpt_oss_moe(const LlamaParts& parts, int layer) {
  const Json& config = parts.config;
  const std::string name = parts.layer(layer) + "mlp.";
  const int count = parts.expert_count();
  const int hidden = parts.frame.shape.hidden;
  const Range all{0, config.size_at("intermediate_size")};
  std::vector<layers::StoredExpert> experts;
  for (int i = 0; i < count; ++i) {
    const auto own = [&](const char* part, int outputs, int inputs) {
      return expert_layer(parts.builder.parameters, name + part, count, i, outputs, inputs);
    };
    const StoredLinear both = own("experts.gate_up_proj", 2 * all.end, hidden);
    experts.push_back(
        {both.rows(all, 0, 2), both.rows(all, 1, 2), own("experts.down_proj", hidden, all.end)});
  }
  layers::Moe moe = sharded_experts(
      parts.builder, parts.linear(name + "router", count, hidden, true), experts, parts.top_k());
  const auto number = [&](const char* key, double usual) {
    return parts.builder.note(key, static_cast<float>(config.positive_or(key, usual)));
  };
  moe.options.gate_slope = number("swiglu_alpha", 1.702);
  moe.options.swiglu_limit = number("swiglu_limit", 7);
  moe.options.up_offset = 1;
  return moe;
}

ModelPtr gpt_oss(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  parts.use_rope({.theta = 150000});
  parts.use_windows([](int i) { return i % 2 == 0; });
  AttentionStyle style = biased_attention(config);
  style.has_sinks = true;
  return llama_like(parts, style, [&](int i) { return gpt_oss_moe(parts, i); });
}

}  // namespace

std::vector<Family> gpt_oss_families() {
  return {{"gpt_oss", gpt_oss, R"(
    "attention_bias": true, "head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072, "sliding_window": 128,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                        "original_max_position_embeddings": 4096})"}};
}

}  // namespace fulmen::models

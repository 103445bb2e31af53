// DFlash: a few Qwen3 layers that fill in a block of mask tokens at once. The block's tokens see
// each other, and the context's keys and values in every layer come straight from the features.
#include <algorithm>
#include <array>
#include <cmath>

#include "models/drafters/dflash2.h"
#include "models/drafters/standalone.h"

namespace fulmen::models {
namespace {

/// Relatives of DFlash name what they add under `dflash_config`.
void check_settings(const Json& config) {
  constexpr auto kFollowed = std::to_array<std::string_view>(
      {"block_size", "causal", "conv_group_size", "conv_kernel_size", "final_logit_softcapping",
       "input_embedding_scale", "mask_token_id", "num_target_layers", "output_multiplier",
       "sample_from_anchor", "selector_rank", "selector_top_k", "swa_window_size",
       "target_layer_ids", "use_aux_hidden_state", "use_swa"});
  check_flag(config, "sample_from_anchor", false);
  check_flag(config, "use_aux_hidden_state", true);
  const std::optional<Json> own = config.find("dflash_config");
  if (!own) return;
  for (const auto& [key, value] : own->members()) {
    if (own->find(key) && std::ranges::find(kFollowed, key) == kFollowed.end())
      value.reject("no such setting, as DFlash and DFlash2 have none");
  }
}

std::vector<int> dflash_taps(const LlamaParts& parts, const Model& target) {
  const Json& config = parts.config;
  if (const auto inputs = config.find("aux_hidden_state_layer_ids"))
    return read_taps(*inputs, 0, target);
  if (const auto outputs = config.find("target_layer_ids")) return read_taps(*outputs, 1, target);
  // One for each of its own layers, evenly from the second layer's output to the third last one's.
  const int count = parts.frame.shape.layers;
  const int layers = target.shape().layers;
  if (count == 1) return {layers / 2 + 1};
  if (layers < count + 3) {
    refuse("the target model has ", layers, " layers; expected at least ", count + 3,
           ", for this DFlash drafter, whose config.json has no target_layer_ids");
  }
  std::vector<int> taps(count);
  for (int i = 0; i < count; ++i)
    taps[i] = 1 + static_cast<int>(std::nearbyint(1 + 1.0 * i * (layers - 4) / (count - 1)));
  return taps;
}

DrafterShape dflash_shape(const LlamaParts& parts, const Model& target) {
  const Json& config = parts.config;
  const std::optional<Json> block = config.find("block_size");
  const int masks = block ? static_cast<int>(block->integer(2, 1 << 12)) - 1 : 15;
  return {.taps = dflash_taps(parts, target),
          .hidden = parts.frame.shape.hidden,
          .mask_token = config.at("mask_token_id").integer(0, target.shape().vocabulary - 1),
          .usual_drafts = std::min(usual_drafts(config, masks), masks),
          .most_drafts = masks};
}

/// Both trainers rotate all of a head, even where config.json has kept the target's smaller share.
int declare_rope(const LlamaParts& parts) {
  const Json whole = Json::parse(R"({"partial_rotary_factor": 1})", "");
  const Json settings = layers::rope_settings(parts.config).value_or(whole).with_overrides(whole);
  return parts.builder.declare(layers::read_rope(parts.config, settings, parts.head_dim(0), {},
                                                 parts.builder.max_model_len));
}

/// A layer with a window is causal, unless config.json says otherwise.
void set_attention(LlamaParts& parts) {
  const Json& config = parts.config;
  const int rope = declare_rope(parts);
  std::vector<bool> slides(parts.frame.shape.layers);
  for (int i = 0; i < std::ssize(slides); ++i)
    slides[i] = parts.is_sliding(i, [](int) { return false; });
  const bool all_slide =
      config.boolean_or("use_swa", false) && std::ranges::count(slides, true) == 0;
  const bool windows_are_causal = !config.boolean_or("sliding_window_non_causal", false);
  for (int i = 0; layers::AttentionOptions & options : parts.layer_options) {
    options.rope = rope;
    if (slides[i] || all_slide)
      options.window =
          config.size_at(config.find("swa_window_size") ? "swa_window_size" : "sliding_window");
    options.is_causal = config.boolean_or(
        "is_causal", config.boolean_or("causal", slides[i++] && windows_are_causal));
  }
}

class Dflash : public Drafter {
 public:
  Dflash(const LlamaParts& parts, const Model& target)
      : Drafter(dflash_shape(parts, target)),
        embedding_(parts.frame.embedding),
        projection_(layers::Linear::joined(
            parts.builder,
            {parts.linear(parts.frame.shape.root + "fc", shape().hidden,
                          static_cast<int>(shape().taps.size()) * target.shape().hidden)})),
        feature_norm_(parts.norm(parts.frame.shape.root + "hidden_norm")),
        final_norm_(parts.final_norm()),
        head_(parts) {
    const AttentionStyle style = biased_attention(parts.config, QkNorm::kEachHead);
    const bool convolves = parts.config.count_or("conv_kernel_size", 0) > 0;
    std::vector<layers::KvWriter::Layer> caches;
    for (int i = 0; i < parts.frame.shape.layers; ++i) {
      const layers::Attention attention = parts.attention(i, style);
      const auto whole = [&](const char* convolution, const Sublayer& sublayer) {
        return convolves ? convolved(parts, parts.layer(i) + convolution, sublayer) : sublayer;
      };
      blocks_.emplace_back(parts, i, whole("attention_conv", attention),
                           whole("mlp_conv", parts.mlp(i)));
      caches.push_back({parts.stored_attention(i, style), attention.cached()});
    }
    fill_ = layers::KvWriter(parts.builder, caches);
    if (parts.config.count_or("selector_rank", 0) > 0) selector_.emplace(parts);
  }

  void project(Pass& pass, const TensorView& tapped, const TensorView& features) const override {
    // Before its norm, the sum may be too large for fp16.
    const TensorView sum = pass.allocate(DType::kFloat32, {tapped.shape[0], shape().hidden});
    projection_.write(pass, {tapped}, sum);
    feature_norm_.write(pass, sum, features);
  }

  void fill(Pass& pass, const TensorView& features) const override { fill_(pass, {features}); }

  TensorView body(Pass& pass, const std::optional<TensorView>& /*features*/) const override {
    Residual stream = embedding_(pass);
    for (const LlamaBlock& block : blocks_) block(pass, stream);
    return final_norm_(stream).values;
  }

  TensorView head(Pass& pass, const TensorView& states, const TensorView& rows) const override {
    const TensorView logits = head_(pass, states, rows);
    if (selector_) (*selector_)(pass, states, rows, logits);
    return logits;
  }

  layers::Head& head_layer() override { return head_.layer(); }

 private:
  layers::Embedding embedding_;
  layers::Linear projection_;
  Norm feature_norm_;
  std::vector<LlamaBlock> blocks_;
  CacheFiller fill_;
  Norm final_norm_;
  DrafterHead head_;
  std::optional<Selector> selector_;
};

}  // namespace

DrafterPtr dflash(const Json& config, Builder& builder, const Model& target) {
  check_settings(config);
  LlamaParts parts = standalone_parts(config, builder, target);
  parts.frame.embedding.scale = static_cast<float>(config.positive_or("input_embedding_scale", 1));
  parts.frame.head.scale *= static_cast<float>(config.positive_or("output_multiplier", 1));
  if (const auto cap = config.find("final_logit_softcapping"); cap && cap->number() != 0)
    parts.frame.head.softcap = static_cast<float>(cap->positive());
  set_attention(parts);
  return std::make_unique<Dflash>(parts, target);
}

}  // namespace fulmen::models

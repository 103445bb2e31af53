// EAGLE-3: a projection of several of the target's layers, and a Llama layer whose attention takes
// the next token's embedding beside that. Each pass hands its residual stream to the next.
#include "core/views.h"
#include "models/drafters/standalone.h"

namespace fulmen::models {
namespace {

constexpr const char* kLayerIds = "eagle_aux_hidden_state_layer_ids";

std::vector<int> eagle_taps(const Json& config, const Model& target) {
  if (!config.boolean_or("use_aux_hidden_state", true)) return {};
  if (const std::optional<Json> list = config.find(kLayerIds)) {
    // Under eagle_config, SpecForge counts the layers' outputs and starts at 1, while others count
    // their inputs and start higher. SGLang tells them apart in the same way.
    const std::optional<Json> nested = config.find("eagle_config");
    const bool counts_outputs =
        nested && nested->find(kLayerIds) && read_taps(*list, 0, target)[0] == 1;
    return read_taps(*list, counts_outputs ? 1 : 0, target);
  }
  const int layers = target.shape().layers;
  if (layers < 7) {
    refuse("the target model has ", layers, " layers; expected at least 7, for an EAGLE-3 drafter ",
           "whose config.json has no ", kLayerIds);
  }
  return {2, layers / 2, layers - 3};
}

/// Makes features of the tapped states. With no taps, the final states are the features.
struct Projection {
  std::optional<layers::Linear> linear;
  /// Of all the columns, or of each tap's.
  std::optional<Norm> norm;
  int normed_columns = 0;

  Projection(const LlamaParts& parts, int taps, int width) {
    Builder& builder = parts.builder;
    const std::string& root = parts.frame.shape.root;
    if (taps == 0) {
      check_fits(parts.config, "hidden_size", width, "width");
      builder.parameters.skip(root + "fc.");
      return;
    }
    linear = layers::Linear::joined(
        builder, {parts.linear(root + "fc", parts.frame.shape.hidden, taps * width,
                               builder.parameters.has_prefix(root + "fc.bias"))});
    std::vector<checkpoint::Slice> weights;
    if (parts.config.boolean_or("norm_before_fc", false)) {
      check_flag(parts.config, "fc_norm", false);
      normed_columns = taps * width;
      weights = {declare_norm_weight(builder, root + "input_norm", normed_columns)};
    } else if (parts.config.boolean_or("fc_norm", false)) {
      normed_columns = width;
      for (int i = 0; i < taps; ++i)
        weights.push_back(declare_norm_weight(builder, concat(root, "fc_norm.", i), width));
    }
    if (!weights.empty())
      norm =
          Norm::rms_of_heads(builder, weights, static_cast<int>(weights.size()), parts.epsilon());
  }

  void operator()(Pass& pass, const TensorView& tapped, const TensorView& features) const {
    if (!linear) return Norm{}.write(pass, tapped, features);
    const TensorView x = norm ? pass.activations(tapped.shape[1]) : tapped;
    if (norm) norm->write(pass, split_last(tapped, normed_columns), split_last(x, normed_columns));
    linear->write(pass, {x}, features);
  }
};

class Eagle3 : public Drafter {
 public:
  Eagle3(const LlamaParts& parts, const Model& target)
      : Drafter({.taps = eagle_taps(parts.config, target),
                 .hidden = parts.frame.shape.hidden,
                 .usual_drafts = usual_drafts(parts.config, kUsualDrafts)}),
        embedding_(parts.frame.embedding),
        projection_(parts, static_cast<int>(shape().taps.size()), target.shape().hidden),
        hidden_norm_(parts.norm(parts.layer(0) + "hidden_norm")),
        final_norm_(parts.final_norm()),
        head_(parts),
        norms_residual_(parts.config.boolean_or("norm_before_residual", false)),
        norms_output_(parts.config.boolean_or("norm_output", false)) {
    const Json& config = parts.config;
    const bool norms_heads =
        parts.builder.parameters.has_prefix(parts.layer(0) + "self_attn.q_norm.");
    for (int i = 0; i < parts.frame.shape.layers; ++i) {
      AttentionStyle style =
          biased_attention(config, norms_heads ? QkNorm::kEachHead : QkNorm::kNone);
      if (i == 0) style.inputs = 2 * shape().hidden;
      const DrafterAttention attention = i + 1 < parts.frame.shape.layers
                                             ? DrafterAttention{parts.attention(i, style), {}}
                                             : drafter_attention(parts, i, style);
      blocks_.emplace_back(parts, i, attention.run,
                           parts.mlp(i, {.has_bias = config.boolean_or("mlp_bias", false)}));
      fill_last_ = attention.fill;
    }
  }

  void project(Pass& pass, const TensorView& tapped, const TensorView& features) const override {
    projection_(pass, tapped, features);
  }

  void fill(Pass& pass, const TensorView& features) const override {
    if (blocks_.size() == 1) return fill_last_(pass, first_input(pass, features));
    Residual stream = run(pass, features, blocks_.size() - 1);
    fill_last_(pass, blocks_.back().attention_norm(stream));
  }

  TensorView body(Pass& pass, const std::optional<TensorView>& features) const override {
    Residual stream = run(pass, chained(features), blocks_.size());
    return (norms_output_ ? final_norm_(stream) : stream.read()).values;
  }

  TensorView head(Pass& pass, const TensorView& states, const TensorView& rows) const override {
    return head_(pass, norms_output_ ? states : final_norm_(pass, states, states.dtype), rows);
  }

  layers::Head& head_layer() override { return head_.layer(); }

 private:
  Input first_input(Pass& pass, const TensorView& features) const {
    return {join_inputs(pass, embedding_, blocks_[0].attention_norm, features, hidden_norm_)};
  }

  Residual run(Pass& pass, const TensorView& features, std::size_t layers) const {
    Residual stream(pass, shape().hidden);
    (norms_residual_ ? hidden_norm_ : Norm{}).write(pass, features, stream.values());
    blocks_[0](pass, stream, first_input(pass, features));
    for (std::size_t i = 1; i < layers; ++i) blocks_[i](pass, stream);
    return stream;
  }

  layers::Embedding embedding_;
  Projection projection_;
  Norm hidden_norm_;
  std::vector<LlamaBlock> blocks_;
  CacheFiller fill_last_;
  Norm final_norm_;
  DrafterHead head_;
  bool norms_residual_, norms_output_;
};

}  // namespace

DrafterPtr eagle3(const Json& config, Builder& builder, const Model& target) {
  for (const char* key : {"use_input_layernorm_in_first_layer", "use_last_layernorm"})
    check_flag(config, key, true);
  check_flag(config, "use_mtp_layernorm", false);
  if (config.size_or("parallel_draft_step", 1) != 1) config.at("parallel_draft_step").reject(1);

  LlamaParts parts = standalone_parts(config, builder, target);
  const std::string unnumbered = parts.frame.shape.root + "midlayer.";
  if (builder.parameters.has_prefix(unnumbered)) parts.first_layer = unnumbered;
  parts.use_rope({.partial = 1});
  parts.use_windows([&](int) { return config.boolean_or("use_sliding_window", false); });
  return std::make_unique<Eagle3>(parts, target);
}

}  // namespace fulmen::models

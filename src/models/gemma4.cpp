// Gemma 4. Beside Gemma 3's parts it has wider heads in the layers without a window, a norm of v,
// and a factor after each layer. Its sizes add some of these: keys that serve as values, layers
// that read an earlier one's cache, experts beside the MLP, and an embedding for each layer.
#include <cmath>
#include <cstdlib>
#include <map>

#include "core/views.h"
#include "kernels/params/routing.h"
#include "layers/elementwise.h"
#include "models/gemma.h"
#include "models/registry.h"

namespace fulmen::models {
namespace {

using layers::Linear;

/// A vector times a constant.
checkpoint::Slice scaled(const LlamaParts& parts, const std::string& name, int size,
                         double factor) {
  const auto multiply = [factor](std::vector<float> values) {
    for (float& value : values) value = static_cast<float>(value * factor);
    return values;
  };
  return parts.builder.parameters.declare(
      name, {size}, {.transform = checkpoint::Transform{{size}, multiply}, .random = {.mean = 1}});
}

/// The experts have their own norms of the stream, and their results join the MLP's.
struct ExpertBranch {
  Norm before_router, before_experts;
  layers::Moe moe;
  Norm after_experts, after_mlp;

  ExpertBranch(const LlamaParts& parts, const std::string& layer) {
    const Json& config = parts.config;
    const int hidden = parts.frame.shape.hidden;
    const int count = parts.expert_count();
    const auto top_k = parts.builder.note(
        "top_k_experts",
        config.at("top_k_experts").integer(1, std::min(count, kernels::kMostChoices)));
    before_router = Norm::rms(parts.builder,
                              scaled(parts, layer + "router.scale", hidden, 1 / std::sqrt(hidden)),
                              parts.epsilon());
    before_experts = parts.norm(layer + "pre_feedforward_layernorm_2");
    moe = sharded_experts(parts.builder, parts.linear(layer + "router.proj", count, hidden),
                          parts.experts(layer, config.size_at("moe_intermediate_size")),
                          static_cast<int>(top_k));
    moe.options.activation = parts.activation(kGemmaMlp.activation_key);
    moe.options.expert_scales = parts.builder.parameters.vector(
        {scaled(parts, layer + "router.per_expert_scale", count, 1)});
    after_experts = parts.norm(layer + "post_feedforward_layernorm_2");
    after_mlp = parts.norm(layer + "post_feedforward_layernorm_1");
  }

  TensorView operator()(Pass& pass, const Residual& stream, const Partial& mlp) const {
    const DType dtype = pass.options().dtype;
    const Partial routed = moe(pass, {before_experts(pass, stream.values(), dtype)},
                               {before_router(pass, stream.values(), dtype)});
    // These may be too large for fp16.
    const TensorView sum = after_mlp(pass, pass.all_reduce(mlp), DType::kFloat32);
    layers::add(pass, after_experts(pass, pass.all_reduce(routed), DType::kFloat32), sum);
    return sum;
  }
};

/// A short vector for each token and layer: from a table, and from the token's usual embedding.
struct LayerEmbeddings {
  int width;
  layers::Embedding table;
  Linear projection;
  Norm norm;

  LayerEmbeddings(const LlamaParts& parts, int width) : width(width) {
    const ModelShape& shape = parts.frame.shape;
    Builder& builder = parts.builder;
    const int vocabulary =
        static_cast<int>(parts.config.at("vocab_size_per_layer_input")
                             .integer(shape.vocabulary, checkpoint::kLargestSize));
    const int all = shape.layers * width;
    const double mean = 1 / std::sqrt(2.0);  // Of the two.
    table = {builder.parameters.matrix(
                 {builder.parameters
                      .declare(shape.root + "embed_tokens_per_layer.weight", {vocabulary, all})
                      .rows(builder.shard.of_vocabulary(shape.vocabulary))}),
             shape.vocabulary, builder.shard,
             static_cast<float>(embedding_scale(builder, width) * mean)};
    projection = Linear::joined(
        builder, {parts.linear(shape.root + "per_layer_model_projection", all, shape.hidden)});
    // The projection is to be divided by the root of the hidden size, which only epsilon notices.
    norm = Norm::rms(builder,
                     scaled(parts, shape.root + "per_layer_projection_norm.weight", width, mean),
                     parts.epsilon() * static_cast<float>(shape.hidden));
  }

  /// [T, layers, width], which lives as long as the stream.
  TensorView operator()(Pass& pass, Residual& stream) const {
    const TensorView all = projection(pass, stream.read());
    stream.keep_activations();
    norm.in_place(pass, split_last(all, width));
    const TensorView rows = pass.allocate(DType::kFloat32, {pass.tokens(), all.shape[1]});
    table.look_up(pass, rows);
    layers::add(pass, rows, all);
    return split_last(all, width);
  }
};

/// What a layer makes of its embedding.
struct EmbeddingBranch {
  Linear gate, up;
  Activation activation;
  Norm after;

  EmbeddingBranch(const LlamaParts& parts, const std::string& layer, int width)
      : gate(Linear::joined(parts.builder, {parts.linear(layer + "per_layer_input_gate", width,
                                                         parts.frame.shape.hidden)})),
        up(Linear::joined(parts.builder, {parts.linear(layer + "per_layer_projection",
                                                       parts.frame.shape.hidden, width)})),
        activation(parts.activation(kGemmaMlp.activation_key) == Activation::kGeglu
                       ? Activation::kGeluTanh
                       : Activation::kSilu),
        after(parts.norm(layer + "post_per_layer_input_norm")) {}

  layers::NormedUpdate operator()(Pass& pass, const Input& x, const TensorView& embedding) const {
    const TensorView gated = gate(pass, x, activation);
    layers::multiply(pass, gated, embedding);
    return after(up(pass, {gated}));
  }
};

class Gemma4 : public Model {
 public:
  explicit Gemma4(const LlamaParts& parts) : Model(parts.frame), final_norm_(parts.final_norm()) {
    const Json& config = parts.config;
    const int width =
        static_cast<int>(config.at("hidden_size_per_layer_input").integer(0, 1 << 12));
    if (width > 0) embeddings_.emplace(parts, width);
    const int own_caches =
        shape().layers -
        parts.builder.note("num_kv_shared_layers", config.count_or("num_kv_shared_layers", 0));
    std::map<bool, layers::Attention> last_of_type;

    for (int i = 0; i < shape().layers; ++i) {
      const std::string layer = parts.layer(i);
      const bool slides = parts.layer_options[i].window.has_value();
      const bool borrows = i >= own_caches;
      if (borrows && !last_of_type.contains(slides)) {
        config.at("num_kv_shared_layers")
            .reject("few enough to leave a layer of each type its own cache");
      }
      AttentionStyle style = biased_attention(config, QkNorm::kEachHead);
      style.scale = 1;
      style.normalizes_values = true;
      style.keys_are_values = !slides && config.boolean_or("attention_k_eq_v", false);
      const layers::Attention attention =
          parts.attention(i, style, borrows ? &last_of_type.at(slides) : nullptr);
      if (!borrows) last_of_type.insert_or_assign(slides, attention);

      const bool is_wide = borrows && config.boolean_or("use_double_wide_mlp", false);
      Block& block = blocks_.emplace_back(
          Block{{parts.norm(layer + "input_layernorm"), attention,
                 parts.norm(layer + "post_attention_layernorm"),
                 parts.norm(layer + "pre_feedforward_layernorm"),
                 parts.mlp(layer + "mlp.", config.size_at("intermediate_size") * (is_wide ? 2 : 1),
                           kGemmaMlp),
                 parts.norm(layer + "post_feedforward_layernorm")},
                layer_scale(parts, layer + "layer_scalar")});
      if (config.boolean_or("enable_moe_block", false)) block.experts.emplace(parts, layer);
      if (width > 0) block.embedding.emplace(parts, layer, width);
    }
  }

  TensorView body(Pass& pass, Residual& stream) const override {
    const TensorView embeddings =
        embeddings_ ? swap_axes((*embeddings_)(pass, stream)) : TensorView{};
    for (int layer = 0; const Block& block : blocks_) {
      stream.mark_layer();
      stream += block.after_attention(pass, block.attention(pass, block.before_attention(stream)));
      const Partial mlp = block.mlp(pass, block.before_mlp(stream));
      stream += block.after_mlp(block.experts ? (*block.experts)(pass, stream, mlp)
                                              : pass.all_reduce(mlp));
      if (block.embedding)
        stream += (*block.embedding)(pass, stream.read(), select(embeddings, layer++));
      stream *= block.scale;
    }
    stream.mark_layer();
    return final_norm_(stream).values;
  }

 private:
  struct Block : GemmaBlock {
    float scale;
    std::optional<ExpertBranch> experts = std::nullopt;
    std::optional<EmbeddingBranch> embedding = std::nullopt;
  };

  static float layer_scale(const LlamaParts& parts, const std::string& name) {
    checkpoint::Parameters& parameters = parts.builder.parameters;
    if (parameters.find(name) != nullptr) parameters.declare(name, {1});
    const std::vector<float> scale = parameters.constants(name);
    return scale.empty() ? 1 : scale[0];
  }

  std::optional<LayerEmbeddings> embeddings_;
  std::vector<Block> blocks_;
  Norm final_norm_;
};

/// transformers writes `per_layer_config`, by the layers' numbers. Published checkpoints have two
/// keys for all the layers without a window.
void set_head_shapes(LlamaParts& parts, const std::function<bool(int)>& slides) {
  const Json& config = parts.config;
  if (const std::optional<Json> by_layer = config.find("per_layer_config")) {
    for (const auto& [number, own] : by_layer->members()) {
      char* end = nullptr;
      const auto index = std::strtoull(number.c_str(), &end, 10);
      if (number.empty() || *end != '\0') own.reject("only layers' numbers as keys");
      for (const auto& [key, value] : own.members()) {
        if (key != "head_dim" && key != "num_key_value_heads")
          value.reject("only head_dim and num_key_value_heads");
      }
      if (index < parts.layer_configs.size())
        parts.layer_configs[index] = config.with_overrides(own);
    }
    return;
  }
  const int usual = config.size_at("num_key_value_heads");
  const int heads = config.boolean_or("attention_k_eq_v", false)
                        ? config.size_or("num_global_key_value_heads", usual)
                        : usual;
  const Json global = Json::parse(concat(R"({"head_dim": )", config.size_or("global_head_dim", 512),
                                         R"(, "num_key_value_heads": )", heads, "}"),
                                  "config.json, for the layers without a window");
  for (int i = 0; i < parts.frame.shape.layers; ++i) {
    if (!parts.is_sliding(i, slides)) parts.layer_configs[i] = config.with_overrides(global);
  }
}

ModelPtr gemma4(const Json& config, Builder& builder) {
  LlamaParts parts(config, builder);
  const int last = parts.frame.shape.layers - 1;
  const auto slides = [last](int i) { return (i + 1) % 6 != 0 && i != last; };
  if (parts.is_sliding(last, slides))
    config.at("layer_types").reject(R"("full_attention" as the last)");
  static_cast<void>(config.size_at("sliding_window"));  // The types of layer go by it.
  set_head_shapes(parts, slides);
  parts.use_layer_types(slides, 1e6, 1e4);
  set_gemma_frame(parts);
  return std::make_unique<Gemma4>(parts);
}

}  // namespace

std::vector<Family> gemma4_families() {
  const std::string both = kGemmaDefaults + std::string(R"(
    "vocab_size": 262144, "num_hidden_layers": 30,
    "rope_parameters": {
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},)");
  return {{.model_type = "gemma4_text",
           .build = gemma4,
           .defaults = both + R"(
    "max_position_embeddings": 131072, "sliding_window": 512,
    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256)",
           .reads_per_layer_config = true},
          {.model_type = "gemma4_unified_text",
           .build = gemma4,
           .defaults = both + R"(
    "max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0)",
           .reads_per_layer_config = true}};
}

}  // namespace fulmen::models

// GPT-2: learned positions, LayerNorm, and weights stored as [inputs, outputs]. CodeGen: attention
// and MLP side by side, and an interleaved rotation of part of each head.
#include <cmath>

#include "layers/attention.h"
#include "layers/mlp.h"
#include "models/registry.h"

namespace fulmen::models {
namespace {

using layers::StoredLinear;

/// The settings as GPT-2 and its descendants spell them.
struct GptConfig {
  ModelShape shape;
  int heads, head_dim, width;
  float epsilon;
  Activation activation = Activation::kGeluTanh;

  GptConfig(const Json& config, Builder& builder) {
    // transformers lets the usual names stand for these.
    const auto key = [&](const char* own, const char* usual) {
      return config.find(usual) ? usual : own;
    };
    const int context = config.size_at(key("n_positions", "max_position_embeddings"));
    shape = {.layers = count_layers(config, key("n_layer", "num_hidden_layers")),
             .hidden = config.size_at(key("n_embd", "hidden_size")),
             .vocabulary = config.size_at("vocab_size"),
             .context = context,
             .usual_context = context,
             .root = find_root(builder, {"transformer."})};
    const char* heads_key = key("n_head", "num_attention_heads");
    heads = config.size_at(heads_key);
    head_dim = even_head_dim(config, shape.hidden, heads_key);
    check_head_dim(config, heads_key, head_dim);
    width = config.size_or("n_inner", 4 * shape.hidden);
    epsilon = static_cast<float>(config.positive_or("layer_norm_epsilon", 1e-5));
    if (const std::optional<Json> given = config.find("activation_function")) {
      const std::string name =
          given->one_of({"gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "silu", "swish"});
      if (name == "gelu") activation = Activation::kGelu;
      if (name == "silu" || name == "swish") activation = Activation::kSilu;
    }
    builder.note("layer_norm_epsilon", epsilon);
    builder.note("activation_function", activation == Activation::kGelu   ? "gelu"
                                        : activation == Activation::kSilu ? "silu"
                                                                          : "gelu_new");
  }

  [[nodiscard]] Norm norm(Builder& builder, const std::string& name) const {
    return Norm::layer_norm(builder, shape.root + name, shape.hidden, epsilon);
  }
};

class Gpt2 : public Model {
 public:
  Gpt2(const Json& config, Builder& builder, const GptConfig& gpt)
      : Model(frame(config, builder, gpt.shape)), final_norm_(gpt.norm(builder, "ln_f")) {
    const int hidden = gpt.shape.hidden;
    const auto flag = [&](const char* key, bool usual) {
      return builder.note(key, config.boolean_or(key, usual));
    };
    const double scale = flag("scale_attn_weights", true) ? 1 / std::sqrt(gpt.head_dim) : 1;
    const bool scale_falls = flag("scale_attn_by_inverse_layer_idx", false);
    for (int i = 0; i < gpt.shape.layers; ++i) {
      const std::string layer = concat("h.", i, ".");
      const auto conv = [&](const char* part, int inputs, int outputs) -> StoredLinear {
        const std::string name = gpt.shape.root + layer + part;
        if (builder.parameters.find(name + ".qweight") != nullptr) {
          return declare_linear(builder.parameters, name, outputs, inputs, true);
        }
        return {
            .name = name,
            .values = builder.parameters.declare(name + ".weight", {inputs, outputs}).transposed(),
            .bias = builder.parameters.declare(name + ".bias", {outputs}, checkpoint::kBias),
            .keeps_layout = true};
      };
      StoredLinear qkv = conv("attn.c_attn", hidden, 3 * hidden);
      qkv.keeps_layout = builder.shard.size == 1;
      const auto third = [&](int place) {
        return qkv.rows({place * hidden, (place + 1) * hidden});
      };
      blocks_.push_back({gpt.norm(builder, layer + "ln_1"),
                         {builder,
                          {gpt.heads,
                           gpt.heads,
                           gpt.head_dim,
                           {third(0)},
                           {third(1)},
                           {third(2)},
                           conv("attn.c_proj", hidden, hidden)},
                          {.scale = static_cast<float>(scale_falls ? scale / (i + 1) : scale)}},
                         gpt.norm(builder, layer + "ln_2"),
                         {builder,
                          {conv("mlp.c_fc", hidden, gpt.width)},
                          gpt.activation,
                          conv("mlp.c_proj", gpt.width, hidden)}});
    }
  }

  TensorView body(Pass& pass, Residual& stream) const override {
    for (const Block& block : blocks_) {
      stream.mark_layer();
      stream += block.attention(pass, block.attention_norm(stream));
      stream += block.mlp(pass, block.mlp_norm(stream));
    }
    stream.mark_layer();
    return final_norm_(stream).values;
  }

 private:
  struct Block {
    Norm attention_norm;
    layers::Attention attention;
    Norm mlp_norm;
    layers::Mlp mlp;
  };

  static Frame frame(const Json& config, Builder& builder, const ModelShape& shape) {
    Frame frame =
        declare_frame(builder, shape, "wte", config.boolean_or("tie_word_embeddings", true));
    const checkpoint::Slice positions =
        builder.parameters.declare(shape.root + "wpe.weight", {shape.context, shape.hidden});
    if (builder.shard.rank == 0)
      frame.embedding.position_table = builder.parameters.matrix({positions});
    return frame;
  }

  std::vector<Block> blocks_;
  Norm final_norm_;
};

class CodeGen : public Model {
 public:
  CodeGen(const Json& config, Builder& builder, const GptConfig& gpt)
      : Model(frame(config, builder, gpt.shape)), final_norm_(gpt.norm(builder, "ln_f")) {
    const int hidden = gpt.shape.hidden;
    if (hidden % kRuns != 0) config.at("n_embd").reject("a multiple of ", kRuns);
    const int rotated = config.size_at("rotary_dim");
    if (rotated % 2 != 0 || rotated > gpt.head_dim) {
      config.at("rotary_dim").reject("an even number up to the head dim, ", gpt.head_dim);
    }
    layers::Rope interleaved = layers::plain_rope(10000, rotated);
    interleaved.interleaved = true;
    const int rope = builder.declare(interleaved);

    for (int i = 0; i < gpt.shape.layers; ++i) {
      const std::string layer = concat("h.", i, ".");
      const auto dense = [&](const char* part, int outputs, int inputs, bool has_bias) {
        return declare_linear(builder.parameters, gpt.shape.root + layer + part, outputs, inputs,
                              has_bias);
      };
      const StoredLinear qkv = dense("attn.qkv_proj", 3 * hidden, hidden, false);
      blocks_.push_back({gpt.norm(builder, layer + "ln_1"),
                         {builder,
                          {gpt.heads, gpt.heads, gpt.head_dim, runs(qkv, 0), runs(qkv, 2),
                           runs(qkv, 1), dense("attn.out_proj", hidden, hidden, false)},
                          {.rope = rope}},
                         {builder,
                          {dense("mlp.fc_in", gpt.width, hidden, true)},
                          gpt.activation,
                          dense("mlp.fc_out", hidden, gpt.width, true)}});
    }
  }

  TensorView body(Pass& pass, Residual& stream) const override {
    for (const Block& block : blocks_) {
      stream.mark_layer();
      const Input x = block.norm(stream);
      stream += block.mlp(pass, x, block.attention(pass, x));
    }
    stream.mark_layer();
    return final_norm_(stream).values;
  }

 private:
  struct Block {
    Norm norm;
    layers::Attention attention;
    layers::Mlp mlp;
  };

  /// The projection is stored in this many runs, each with its queries, its values and its keys.
  static constexpr int kRuns = 4;

  static std::vector<StoredLinear> runs(const StoredLinear& qkv, int place) {
    const int size = qkv.inputs() / kRuns;
    return qkv.runs({place * size, (place + 1) * size}, 3 * size);
  }

  static Frame frame(const Json& config, Builder& builder, const ModelShape& shape) {
    if (const std::optional<Json> head_dim = config.find("head_dim")) {
      head_dim->reject("none: it marks CodeGen2, whose own code orders q, k and v in other ways");
    }
    Frame frame =
        declare_frame(builder, shape, "wte", config.boolean_or("tie_word_embeddings", false));
    frame.head.linear.bias = builder.parameters.vector(
        {builder.parameters.declare("lm_head.bias", {shape.vocabulary}, checkpoint::kBias)
             .rows(builder.shard.of_vocabulary(shape.vocabulary))});
    return frame;
  }

  std::vector<Block> blocks_;
  Norm final_norm_;
};

template <typename Gpt>
ModelPtr build(const Json& config, Builder& builder) {
  return std::make_unique<Gpt>(config, builder, GptConfig(config, builder));
}

}  // namespace

std::vector<Family> gpt_families() { return {{"codegen", build<CodeGen>}, {"gpt2", build<Gpt2>}}; }

}  // namespace fulmen::models

// The settings and the tensor names that Llama's many relatives share, as layers.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "layers/attention.h"
#include "layers/mlp.h"
#include "layers/moe.h"
#include "models/model.h"

namespace fulmen::models {

/// An attention layer or an MLP, of any kind.
using Sublayer = std::function<Partial(Pass&, const Input&)>;
/// Makes that of a layer, given its number.
using SublayerAt = std::function<Sublayer(int)>;

enum class QkNorm : std::uint8_t { kNone, kEachHead, kAllHeads };

struct AttentionStyle {
  bool qkv_bias = false;
  bool out_bias = false;
  QkNorm qk_norm = QkNorm::kNone;
  bool has_sinks = false;
  bool is_fused = false;  ///< q, k and v are stored as one `qkv_proj`.
  bool normalizes_values = false;
  bool keys_are_values = false;  ///< There is no `v_proj`.
  bool is_gated = false;         ///< In `q_proj`, each head's gate follows its query.
  std::optional<float> scale = std::nullopt;
  std::optional<float> softcap = std::nullopt;
  std::optional<int> inputs = std::nullopt;  ///< If they aren't the hidden size.
};

/// With biases on all four projections if `attention_bias` says so.
AttentionStyle biased_attention(const Json& config, QkNorm qk_norm = QkNorm::kNone);

struct MlpStyle {
  bool has_bias = false;
  bool is_fused = false;  ///< The gate and the up projection are stored as one `gate_up_proj`.
  const char* activation_key = "hidden_act";
};

/// A family sets RoPE and windows first, and then takes its layers.
class LlamaParts {
 public:
  LlamaParts(const Json& config, Builder& builder);
  /// For a drafter, whose frame is mostly its target's.
  LlamaParts(const Json& config, Builder& builder, Frame frame);

  const Json& config;
  Builder& builder;
  /// Read when the model is made.
  Frame frame;
  /// For each layer: its RoPE and its window.
  std::vector<layers::AttentionOptions> layer_options;
  /// For each layer: where `head_dim` and `num_key_value_heads` are read.
  std::vector<Json> layer_configs;
  bool zero_centered_norms = false;
  /// What the first layer's names start with, if it has no number.
  std::optional<std::string> first_layer;

  /// For all layers. By default it is for the heads' dims.
  void use_rope(const layers::RopeStyle& style = {}, std::optional<int> dims = std::nullopt);
  /// `sliding_window` for all layers, in the families whose models ignore `layer_types`.
  void use_window();
  /// `sliding_window`, for the layers that `layer_types` marks, or without that list `slides` does.
  void use_windows(const std::function<bool(int)>& slides = [](int) { return true; });
  /// The same, and a RoPE for each type of layer. `rope_scaling` is for those without a window.
  /// Without a `sliding_theta` the types share their base, and `rope_parameters` may be one set,
  /// which then stands for `rope_scaling`: early releases of transformers 5 saved OLMo 3 so.
  void use_layer_types(const std::function<bool(int)>& slides, double theta,
                       std::optional<double> sliding_theta = std::nullopt);

  /// From a list with one for each layer, if config.json has that.
  [[nodiscard]] std::optional<Json> item_for_layer(const char* key, int index) const;
  /// What the names of a layer's tensors start with.
  [[nodiscard]] std::string layer(int index) const;
  [[nodiscard]] layers::StoredLinear linear(const std::string& name, int outputs, int inputs,
                                            bool has_bias = false) const;
  /// Over the hidden size.
  [[nodiscard]] Norm norm(const std::string& name) const;
  [[nodiscard]] Norm final_norm() const { return norm(frame.shape.root + "norm"); }

  [[nodiscard]] layers::Attention attention(int index, const AttentionStyle& style,
                                            const layers::Attention* source = nullptr) const;
  [[nodiscard]] layers::StoredAttention stored_attention(int index, const AttentionStyle& style,
                                                         bool has_keys = true) const;
  /// A layer's options, with the checkpoint's scales for an FP8 cache.
  [[nodiscard]] layers::AttentionOptions attention_options(int index) const;

  [[nodiscard]] layers::Mlp mlp(int index, const MlpStyle& style = {}) const;
  [[nodiscard]] layers::Mlp mlp(const std::string& prefix, int width,
                                const MlpStyle& style = {}) const;
  /// What the names in a layer's block of experts start with.
  [[nodiscard]] std::string moe_prefix(int index) const;
  /// Stored one by one, or else in two tensors, as transformers holds them. They have no biases.
  [[nodiscard]] std::vector<layers::StoredExpert> experts(const std::string& prefix,
                                                          int width) const;
  /// Those, with the router "gate".
  [[nodiscard]] layers::Moe moe(int index, int width) const;

  [[nodiscard]] int head_dim(int index) const;
  [[nodiscard]] int expert_count() const;
  [[nodiscard]] int top_k() const;
  [[nodiscard]] float epsilon() const;
  [[nodiscard]] Activation activation(const char* key) const;
  [[nodiscard]] bool is_sliding(int index, const std::function<bool(int)>& slides) const;

 private:
  int declare(const layers::Rope& rope);
};

}  // namespace fulmen::models

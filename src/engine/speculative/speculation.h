// What `speculative_config` came to: the method, its drafter's weights, and that drafter's passes.
#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "engine/runner/model_memory.h"
#include "fulmen/engine.h"
#include "models/drafters/config.h"
#include "models/registry.h"

namespace fulmen::engine {

/// With neither a `model` nor a `drafter`, drafts come from n-grams.
struct Speculation {
  int drafts = 0;
  int shortest_match = 0;
  int longest_match = 0;
  bool is_adaptive = true;
  bool is_quantized = false;  ///< By its own option.
  /// In a step with drafts.
  int most_tokens = 0;

  std::variant<std::monostate, models::ModelConfig, models::DrafterConfig> config;
  std::unique_ptr<checkpoint::Parameters> parameters;
  models::ModelPtr model;
  layers::Head model_head;
  std::vector<layers::StateSpec> model_states;
  models::DrafterPtr drafter;

  [[nodiscard]] bool has_network() const { return parameters != nullptr; }
  /// Set if one pass makes all the drafts.
  [[nodiscard]] std::optional<int> mask_token() const {
    return drafter ? drafter->shape().mask_token : std::nullopt;
  }
  /// Such a draft model can't go back to a token, nor start from another sequence's pages.
  [[nodiscard]] bool is_recurrent() const { return !model_states.empty(); }
  /// Whether drafts start from the features of the model's last step.
  [[nodiscard]] bool reads_features() const { return drafter && !mask_token(); }

  /// Declares the network, and adds its caches to those of `whole`, which has declared `target`.
  void build(const models::Model& target, layers::Builder& whole);
  /// As Setup::rebuild, after the target.
  void rebuild(const models::Model& target, layers::Builder& whole);
  [[nodiscard]] FeatureBuffers outline_features(int max_tokens, int max_sequences,
                                                const models::ModelShape& target,
                                                DType dtype) const;

  /// Has the model's pass over `batch` leave the states that the drafter reads.
  void tap(layers::Batch& batch, const FeatureBuffers& buffers) const;
  /// After that pass, whose final states are given, adds the batch to the drafter's cache.
  void fill(layers::Pass& pass, const TensorView& states, const TensorView& next_tokens,
            const FeatureBuffers& buffers) const;
  /// One pass of the network, whose states its head then takes. The first has `feature_rows`.
  TensorView body(layers::Pass& pass, const std::optional<TensorView>& feature_rows,
                  const FeatureBuffers& buffers) const;
  TensorView head(layers::Pass& pass, const TensorView& states, const TensorView& rows) const;
};

/// The model that drafts are for. `builder` has declared it, and gets the drafter's caches too.
struct Target {
  const models::ModelConfig& config;
  const models::Model& model;
  layers::Builder& builder;
};

/// Reads no weight yet. `options` must have a speculative_config.
Speculation declare_speculation(const EngineOptions& options, int max_tokens, const Target& target);

}  // namespace fulmen::engine

#include "engine/speculative/speculation.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "checkpoint/stored_linear.h"
#include "core/floats.h"
#include "core/views.h"
#include "engine/checks.h"
#include "engine/quantization_choice.h"
#include "ops/layers/copy.h"

namespace fulmen::engine {
namespace {

namespace fs = std::filesystem;
using checkpoint::Parameters;

constexpr std::array kMethods{"ngram", "draft_model", "mtp", "eagle3", "dflash"};
constexpr int kMostDrafts = 64;
/// They cost nothing to make, so a policy that adapts may use twice as many tokens on long matches.
constexpr int kUsualNgramDrafts = 7;
constexpr int kUsualAdaptiveNgramDrafts = 15;
constexpr int kUsualModelDrafts = 5;
constexpr int kLongestMatch = 64;
/// Beyond about this many tokens a GPU's step is bound by arithmetic, and drafts gain little. Each
/// needs a row of logits.
constexpr int kMostVerifiedTokens = 256;

std::string method_of(const SpeculativeConfig& config) {
  if (config.method.empty()) {
    if (config.model.empty()) refuse("speculative_config has no method and no model; expected one");
    return models::drafter_method(config.model).value_or("draft_model");
  }
  if (std::ranges::count(kMethods, config.method) == 0) {
    refuse("speculative_config.method is \"", config.method,
           "\"; expected ngram, draft_model, mtp, eagle3 or dflash");
  }
  if (config.method == "ngram" && !config.model.empty()) {
    refuse("speculative_config has a model; expected none for ngram");
  }
  if (config.method != "ngram" && config.method != "mtp" && config.model.empty()) {
    refuse("speculative_config has no model; expected one for ", config.method);
  }
  return config.method;
}

void set_matches(const SpeculativeConfig& config, Speculation& speculation) {
  const int longest =
      config.prompt_lookup_max.value_or(std::max(config.prompt_lookup_min.value_or(1), 12));
  speculation.longest_match =
      checked("speculative_config.prompt_lookup_max", longest, 1, kLongestMatch);
  speculation.shortest_match =
      checked("speculative_config.prompt_lookup_min",
              config.prompt_lookup_min.value_or(std::min(longest, 2)), 1, longest);
}

/// The head is most of what a drafter reads. In 4 bits it still finds the few logits that matter,
/// which pays for the launch that computes those if it is large.
void add_rough_copy(layers::Head& head, Parameters& owner, bool is_wanted) {
  constexpr std::int64_t kLeastBytes = 64 << 20;
  const TensorView& weight = head.linear.weight.values;
  const std::int64_t bytes = weight.shape[0] * weight.shape[1] * size_of(weight.dtype);
  if (!is_float(weight.dtype) || head.linear.bias || weight.shape[1] % 32 != 0) return;
  if (!is_wanted && bytes < kLeastBytes) return;
  head.rough = {checkpoint::rounded_copy(owner, weight, WeightFormat::kInt4), std::nullopt, true};
}

/// A drafter in the model's own checkpoint is stored and rounded as the model is.
std::unique_ptr<Parameters> open_parameters(const fs::path& folder,
                                            const checkpoint::Json& settings,
                                            const EngineOptions& options, const Target& target) {
  const SpeculativeConfig& config = *options.speculative_config;
  Parameters::Options loading = target.builder.parameters.options();
  if (!config.model.empty() || config.quantization) {
    choose_quantization(folder, settings, config.quantization, options.dummy_weights, loading);
  }
  std::optional<checkpoint::Safetensors> files;
  if (!options.dummy_weights) files.emplace(folder);
  return std::make_unique<Parameters>(std::move(files), std::move(loading));
}

void declare_network(const std::string& method, const EngineOptions& options, const Target& target,
                     Speculation& speculation) {
  const fs::path& named = options.speculative_config->model;
  const fs::path& folder = named.empty() ? target.config.folder() : named;
  if (method == "draft_model") {
    if (const std::optional<std::string> other = models::drafter_method(folder)) {
      refuse("speculative_config.method is draft_model; expected ", *other,
             ", which its model is for");
    }
    const auto& config = speculation.config.emplace<models::ModelConfig>(folder, "");
    speculation.parameters = open_parameters(folder, config.settings(), options, target);
  } else {
    const auto& config =
        speculation.config.emplace<models::DrafterConfig>(method, folder, target.config);
    speculation.parameters = open_parameters(folder, config.settings(), options, target);
  }
  speculation.build(target.model, target.builder);
}

}  // namespace

Speculation declare_speculation(const EngineOptions& options, int max_tokens,
                                const Target& target) {
  const SpeculativeConfig& config = *options.speculative_config;
  const std::string method = method_of(config);
  Speculation speculation;
  speculation.is_adaptive = config.adaptive;
  speculation.is_quantized = config.quantization.has_value();
  int usual = config.adaptive ? kUsualAdaptiveNgramDrafts : kUsualNgramDrafts;
  int most = kMostDrafts;
  if (method == "ngram") {
    if (config.quantization)
      refuse("speculative_config has a quantization; expected none for ngram");
    set_matches(config, speculation);
  } else {
    declare_network(method, options, target, speculation);
    usual = speculation.drafter ? speculation.drafter->shape().usual_drafts : kUsualModelDrafts;
    if (speculation.drafter) most = speculation.drafter->shape().most_drafts.value_or(most);
  }
  speculation.drafts = checked("speculative_config.num_speculative_tokens",
                               config.num_speculative_tokens.value_or(usual), 1, most);
  speculation.most_tokens =
      std::min({options.max_num_seqs * (1 + speculation.drafts),
                std::max(options.max_num_seqs, kMostVerifiedTokens), max_tokens});
  return speculation;
}

void Speculation::build(const models::Model& target, layers::Builder& whole) {
  layers::Builder builder{*parameters,  whole.shard,  whole.max_model_len,
                          whole.caches, whole.states, whole.ropes};
  if (const auto* own = std::get_if<models::DrafterConfig>(&config)) {
    drafter = own->build(builder, target);
  } else {
    model = std::get<models::ModelConfig>(config).build(builder);
    if (model->shape().vocabulary != target.shape().vocabulary) {
      refuse("the draft model has a vocabulary of ", model->shape().vocabulary, "; expected ",
             target.shape().vocabulary, ", the target's");
    }
  }
  layers::Head& head = drafter ? drafter->head_layer() : model_head = model->frame().head;
  const bool is_borrowed =
      head.linear.weight.values.data == target.frame().head.linear.weight.values.data;
  add_rough_copy(head, is_borrowed ? whole.parameters : *parameters, is_quantized);
  model_states.assign(builder.states.begin() + std::ssize(whole.states), builder.states.end());
  // A drafter goes back to tokens that the model has left behind, so none of its pages is freed.
  for (std::size_t i = whole.caches.size(); i < builder.caches.size(); ++i)
    builder.caches[i].window.reset();
  whole.caches = std::move(builder.caches);
  whole.ropes = std::move(builder.ropes);
}

void Speculation::rebuild(const models::Model& target, layers::Builder& whole) {
  if (!has_network()) return;
  parameters->declare_again();
  build(target, whole);
}

FeatureBuffers Speculation::outline_features(int max_tokens, int max_sequences,
                                             const models::ModelShape& target, DType dtype) const {
  if (!drafter) return {};
  const auto outline = [dtype](std::int64_t rows, std::int64_t columns) {
    return TensorView::contiguous(nullptr, dtype, {rows, columns});
  };
  const models::DrafterShape& own = drafter->shape();
  return {outline(max_tokens, std::ssize(own.taps) * target.hidden),
          outline(max_tokens, own.hidden), outline(max_sequences, own.hidden)};
}

void Speculation::tap(layers::Batch& batch, const FeatureBuffers& buffers) const {
  if (!drafter || drafter->shape().taps.empty()) return;
  batch.taps = {drafter->shape().taps, first_rows(buffers.tapped, batch.tokens.shape[0])};
}

void Speculation::fill(layers::Pass& pass, const TensorView& states, const TensorView& next_tokens,
                       const FeatureBuffers& buffers) const {
  if (!drafter) return;
  const TensorView features = first_rows(buffers.features, pass.tokens());
  pass.hand_to_drafter(next_tokens);
  drafter->project(pass, pass.batch().taps ? pass.batch().taps->states : states, features);
  drafter->fill(pass, features);
}

TensorView Speculation::body(layers::Pass& pass, const std::optional<TensorView>& feature_rows,
                             const FeatureBuffers& buffers) const {
  if (model) {
    layers::Residual stream = model->embed(pass);
    return model->body(pass, stream);
  }
  if (!reads_features()) return drafter->body(pass, std::nullopt);
  const TensorView carried = first_rows(buffers.carried, pass.tokens());
  pass.launch([&](const Context& context) {
    if (feature_rows) ops::embedding({buffers.features, *feature_rows}, {}, carried, context);
  });
  const TensorView states = drafter->body(pass, carried);
  pass.launch([&](const Context& context) { ops::copy(states, carried, context); });
  return states;
}

TensorView Speculation::head(layers::Pass& pass, const TensorView& states,
                             const TensorView& rows) const {
  return model ? model_head(pass, states, rows) : drafter->head(pass, states, rows);
}

}  // namespace fulmen::engine

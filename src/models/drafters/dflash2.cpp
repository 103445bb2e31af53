#include "models/drafters/dflash2.h"

#include <array>
#include <bit>
#include <utility>

#include "core/views.h"
#include "kernels/params/drafting.h"
#include "ops/layers/copy.h"
#include "ops/layers/drafting.h"
#include "ops/layers/sampling.h"

namespace fulmen::models {
namespace {

constexpr std::int64_t kSettingsWords = ops::kWordsIn<kernels::SamplingRow>;

/// The tokens of each sequence.
int block_of(const layers::Batch& batch) {
  const std::int64_t tokens = batch.tokens.shape[0];
  return batch.cu_seqlens ? static_cast<int>(tokens / (batch.cu_seqlens->shape[0] - 1)) : 1;
}

}  // namespace

Sublayer convolved(const LlamaParts& parts, const std::string& name, Sublayer sublayer) {
  checkpoint::Parameters& parameters = parts.builder.parameters;
  const int hidden = parts.frame.shape.hidden;
  const auto taps = static_cast<int>(parts.config.at("conv_kernel_size").integer(1, 16));
  const int group = parts.config.size_at("conv_group_size");
  if (hidden % group != 0)
    parts.config.at("conv_group_size").reject("a divisor of the hidden size, ", hidden);
  const int width = taps * hidden / group;
  const checkpoint::Slice both = parameters.declare(name + ".base_kernel", {2, taps, hidden},
                                                    {.stacked = true, .random = {.mean = 0.5F}});
  const std::array weights{parameters.matrix({both.at(0)}), parameters.matrix({both.at(1)})};
  const layers::Linear projection = layers::Linear::joined(
      parts.builder, {parts.linear(name + ".kernel_projection", 2 * width, hidden)});

  return [=, sublayer = std::move(sublayer)](Pass& pass, const Input& x) -> Partial {
    const TensorView changes = projection(pass, x);
    const auto convolve = [&](int side, const TensorView& from) {
      const TensorView out = pass.allocate(from.dtype, {pass.tokens(), hidden});
      pass.launch([&](const Context& context) {
        ops::block_conv(from, weights[side], slice(changes, 1, std::int64_t{side} * width, width),
                        block_of(pass.batch()), out, context);
      });
      return out;
    };
    // The second is linear, so it may come before the sum over the ranks.
    return {convolve(1, sublayer(pass, {convolve(0, x.values)}).values)};
  };
}

Selector::Selector(const LlamaParts& parts)
    : candidates_(static_cast<int>(
          parts.config.at("selector_top_k")
              .integer(1, std::min(kernels::kMostCandidates, parts.frame.head.vocabulary)))) {
  checkpoint::Parameters& parameters = parts.builder.parameters;
  const ModelShape& shape = parts.frame.shape;
  const std::string root = shape.root + "candidate_selector.";
  const int rank = parts.config.size_at("selector_rank");
  const auto codebook = [&](const std::string& name) {
    const bool has_suffix = parameters.find(name + ".weight") != nullptr;
    return parameters.matrix(
        {parameters.declare(has_suffix ? name + ".weight" : name, {shape.vocabulary, rank})});
  };
  projection_ = layers::Linear::exact(
      parts.builder, {parts.linear(root + "hidden_projection", rank, shape.hidden)});
  predecessors_ = codebook(root + "predecessor_codebook");
  successors_ = codebook(root + "successor_codebook");
  // A given token spares the sampler its draw.
  const auto words = std::bit_cast<std::array<std::int32_t, kSettingsWords>>(
      kernels::SamplingRow{.given = 0, .top_logprobs = candidates_});
  settings_ = constant_list(parameters, root, kSettingsWords,
                            [=] { return std::vector(words.begin(), words.end()); });
}

void Selector::operator()(Pass& pass, const TensorView& states, const TensorView& rows,
                          const TensorView& logits) const {
  constexpr DType kInt = DType::kInt32;
  constexpr DType kFloat = DType::kFloat32;
  const std::int64_t count = rows.shape[0];
  const TensorView projected = pass.allocate(kFloat, {states.shape[0], projection_.outputs()});
  projection_.write(pass, {states}, projected);
  const TensorView chosen = pass.allocate(kFloat, {count, projection_.outputs()});
  const ops::SamplingRules rules{
      pass.allocate(kInt, {count, kSettingsWords}),
      pass.allocate(kInt, {0, ops::kWordsIn<kernels::TokenAdjustment>}),
      pass.allocate(kInt, {0, kernels::mask_words(static_cast<int>(logits.shape[1]))})};
  const ops::Samples best{pass.allocate(kInt, {count}), pass.allocate(kFloat, {count}),
                          pass.allocate(kInt, {count, candidates_}),
                          pass.allocate(kFloat, {count, candidates_}), pass.allocate(kInt, {0})};
  pass.launch([&](const Context& context) {
    TensorView repeated = split_first(settings_, 1);
    repeated.shape[0] = count;
    repeated.strides[0] = 0;
    ops::copy(repeated, rules.settings, context);
    ops::sample(logits, rules, best, context);
    ops::embedding({projected, rows}, {}, chosen, context);
    const TensorView anchors = every_nth(pass.batch().tokens, 0, block_of(pass.batch()));
    ops::score_path({anchors, best.top_tokens, best.top_logprobs, chosen}, predecessors_,
                    successors_, logits, context);
  });
}

}  // namespace fulmen::models

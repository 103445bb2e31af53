#include "models/drafters/parts.h"

#include <utility>

#include "core/views.h"
#include "ops/layers/copy.h"

namespace fulmen::models {

DrafterAttention drafter_attention(const LlamaParts& parts, int index,
                                   const AttentionStyle& style) {
  const layers::Attention attention = parts.attention(index, style);
  return {attention, layers::KvWriter(parts.builder, {{parts.stored_attention(index, style),
                                                       attention.cached()}})};
}

const TensorView& chained(const std::optional<TensorView>& features) {
  if (!features) refuse("a chained drafter got no features; expected a row for each token");
  return *features;
}

TensorView join_inputs(Pass& pass, const layers::Embedding& embedding, const Norm& embedding_norm,
                       const TensorView& features, const Norm& feature_norm) {
  const std::int64_t hidden = features.shape[1];
  const TensorView joined = pass.activations(2 * hidden);
  const TensorView rows = pass.allocate(DType::kFloat32, {pass.tokens(), hidden});
  embedding.look_up(pass, rows);
  embedding_norm.write(pass, rows, slice(joined, 1, 0, hidden));
  feature_norm.write(pass, features, slice(joined, 1, hidden, hidden));
  return joined;
}

TensorView constant_list(checkpoint::Parameters& parameters, const std::string& name,
                         std::int64_t count,
                         const std::function<std::vector<std::int32_t>()>& make) {
  const TensorView memory = select(parameters.allocate(DType::kInt32, 1, count), 0);
  const auto write = [=, context = parameters.options().context] {
    ops::copy(checkpoint::dense_view(make().data(), DType::kInt32, {count}), memory, context);
  };
  parameters.derive(write, name);
  return memory;
}

LlamaParts drafter_parts(const Json& config, Builder& builder, Frame frame) {
  LlamaParts parts(config, builder, std::move(frame));
  for (layers::AttentionOptions& options : parts.layer_options) options.may_cascade = false;
  return parts;
}

void check_fits(const Json& config, const char* key, int targets, const char* what) {
  if (config.size_or(key, targets) != targets)
    config.at(key).reject(targets, ", the target model's ", what);
}

void check_all_read(const Builder& builder, const std::string& prefix) {
  for (const std::string& name : builder.parameters.leftovers()) {
    if (!name.starts_with(prefix)) continue;
    refuse("tensor ", name,
           " has no place in the drafter that config.json describes; expected only weights that "
           "the drafter uses");
  }
}

}  // namespace fulmen::models

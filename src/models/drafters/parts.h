// What the drafters are made of, beside Llama's parts.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "layers/kv_writer.h"
#include "models/drafters/drafter.h"
#include "models/llama.h"

namespace fulmen::models {

/// The drafts that a chained drafter makes, unless its config.json says otherwise.
inline constexpr int kUsualDrafts = 3;

/// Adds an attention layer's input to its cache, and computes nothing else.
using CacheFiller = std::function<void(Pass&, const Input&)>;

struct DrafterAttention {
  Sublayer run;
  CacheFiller fill;
};

DrafterAttention drafter_attention(const LlamaParts& parts, int index, const AttentionStyle& style);

/// The features that a drafter without a mask token must get.
const TensorView& chained(const std::optional<TensorView>& features);

/// The norms of the batch's embeddings and of its features, side by side.
TensorView join_inputs(Pass& pass, const layers::Embedding& embedding, const Norm& embedding_norm,
                       const TensorView& features, const Norm& feature_norm);

/// int32 [count], on the model's device. `make` is called when the tensors under `name` are loaded.
TensorView constant_list(checkpoint::Parameters& parameters, const std::string& name,
                         std::int64_t count,
                         const std::function<std::vector<std::int32_t>()>& make);

/// Parts whose layers never read shared prefixes apart.
LlamaParts drafter_parts(const Json& config, Builder& builder, Frame frame);

/// Throws unless the setting is absent, or is what the target has. `what` names that.
void check_fits(const Json& config, const char* key, int targets, const char* what);

/// Throws for a tensor that starts with `prefix`, and that nothing has declared.
void check_all_read(const Builder& builder, const std::string& prefix = "");

}  // namespace fulmen::models

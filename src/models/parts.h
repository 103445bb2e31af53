// What the families are put together from: common settings, and layers by their stored names.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "models/model.h"
#include "models/weights.h"

namespace fulmen::models {

using checkpoint::Json;

/// A positive integer.
int size_at(const Json& config, const char* key);
int size_or(const Json& config, const char* key, int fallback);

/// The hidden size over the heads, which `heads_key` names.
int even_share(const Json& config, int hidden, const char* heads_key);
void check_head_dim(const Json& config, const char* key, int head_dim);

/// The shape and the activation, as GPT-2 and its descendants spell them.
ModelShape gpt_shape(const Json& config);
Activation gpt_activation(const Json& config);

ops::Norm rms_norm(Weights& weights, const std::string& name, int size, float epsilon);
ops::Norm layer_norm(Weights& weights, const std::string& name, int size, float epsilon);

struct Projection {
  std::string name;
  std::int64_t outputs;
};

/// One layer that gives the outputs of several, in order.
Linear linear_layer(Weights& weights, const std::vector<Projection>& projections,
                    std::int64_t inputs, bool has_bias);

/// Sets the token table and the head's weight, which are one if the embeddings are tied.
void load_vocabulary(Weights& weights, const std::string& table_name, bool tied, Model& model);

}  // namespace fulmen::models

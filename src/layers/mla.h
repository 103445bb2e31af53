// Multi-head latent attention (MLA). A token's keys and values, for all the heads, come from one
// short latent vector, and the cache keeps only that and the dims that rotate.
//
// It runs in the absorbed form: each head's key projection is applied to its query, and its value
// projection to its result. All the heads then attend to the cache as it is.
#pragma once

#include <optional>

#include "layers/attention.h"

namespace fulmen::layers {

/// With all the heads.
struct StoredMla {
  int heads = 0;
  int plain_dim = 0;  ///< Of a query or a key, before the dims that rotate.
  int rope_dim = 0;
  int value_dim = 0;
  /// If the queries have a latent vector too. Otherwise `q_up` takes the layer's input.
  std::optional<StoredLinear> q_down;
  std::optional<Norm> q_norm;
  StoredLinear q_up;
  StoredLinear kv_down;  ///< The latent vector, and then the dims that rotate.
  Norm kv_norm;
  StoredLinear kv_up;  ///< For each head, a key's plain dims and then the value.
  StoredLinear out;
};

class Mla {
 public:
  Mla(Builder& builder, const StoredMla& stored, AttentionOptions options);

  Partial operator()(Pass& pass, const Input& x) const;
  [[nodiscard]] const CachedAttention& cached() const { return attention_; }

 private:
  int heads_, plain_dim_, rope_dim_, value_dim_, latent_dim_;
  Linear down_;  ///< The queries or their latent vector, and then `kv_down`.
  std::optional<Norm> q_norm_;
  std::optional<Linear> q_up_;
  Norm kv_norm_;
  TensorView keys_up_;    ///< [heads, plain dim, latent dim]
  TensorView values_up_;  ///< [heads, latent dim, value dim]
  Linear out_;
  CachedAttention attention_;
};

}  // namespace fulmen::layers

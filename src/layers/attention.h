// Causal self-attention over a paged cache, with the heads sharded over the ranks.
#pragma once

#include <optional>
#include <vector>

#include "layers/linear.h"
#include "layers/norm.h"

namespace fulmen::layers {

struct AttentionOptions {
  std::optional<int> rope = std::nullopt;    ///< From the Builder.
  std::optional<int> window = std::nullopt;  ///< As in CacheSpec.
  std::optional<float> scale = std::nullopt;
  std::optional<float> softcap = std::nullopt;
  /// For an FP8 cache.
  float k_scale = 1;
  float v_scale = 1;
};

/// What lies between the projections: RoPE, a layer's cache, and the attention itself.
class CachedAttention {
 public:
  CachedAttention() = default;
  CachedAttention(Builder& builder, CacheSpec cache, const AttentionOptions& options,
                  const std::optional<TensorView>& sinks = std::nullopt);

  /// Rotates q into `q_out`, and k into the cache. All are [T, heads, dims]. For a latent cache, q
  /// and k are only the dims that rotate, which follow the values.
  void append(Pass& pass, const TensorView& q, const TensorView& q_out, const TensorView& k,
              const TensorView& v) const;
  /// [T, heads * value dim]
  TensorView attend(Pass& pass, const TensorView& q) const;

 private:
  CacheSpec spec_;
  int cache_ = 0;
  AttentionOptions options_;
  std::optional<TensorView> sinks_;
};

/// RMSNorms of q and k before their rotation: of each head, or of all the heads together.
struct QkNorm {
  checkpoint::Slice q, k;
  float epsilon = 0;
  bool is_of_each_head = true;
};

/// With all the heads. A projection may come in several runs of rows.
struct StoredAttention {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  std::vector<StoredLinear> q, k, v;
  StoredLinear out;
  std::optional<QkNorm> qk_norm = std::nullopt;
  std::optional<checkpoint::Slice> sinks = std::nullopt;
};

/// Multi-head, grouped-query or multi-query.
class Attention {
 public:
  Attention(Builder& builder, const StoredAttention& stored, const AttentionOptions& options);

  Partial operator()(Pass& pass, const Input& x) const;

 private:
  Linear qkv_, out_;
  int head_dim_;
  Range q_, k_, v_;  ///< This rank's heads, among the outputs of `qkv_`.
  std::optional<Norm> head_norm_;
  /// Norms of all the heads, and the outputs that each takes.
  std::vector<std::pair<Norm, Range>> wide_norms_;
  CachedAttention attention_;
};

}  // namespace fulmen::layers

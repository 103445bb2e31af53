// Self-attention over a paged cache, with the heads sharded over the ranks.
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
  /// Otherwise a query sees the later tokens of its batch too, as far as the window reaches.
  bool is_causal = true;
  /// Whether it may read shared prefixes apart.
  bool may_cascade = true;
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
  /// With a norm of `heads` first, as in ops::norm_and_append. It rotates q in place.
  void append(Pass& pass, const TensorView& heads, const Norm& norm, const TensorView& q,
              const TensorView& k, const TensorView& v) const;
  /// Without queries.
  void append(Pass& pass, const TensorView& k, const TensorView& v) const;
  /// In the place of `append`, for a layer that reads what another has appended.
  void rotate(Pass& pass, const TensorView& q) const;
  /// [T, heads * value dim]
  TensorView attend(Pass& pass, const TensorView& q) const;

 private:
  /// Where k and v go.
  [[nodiscard]] PagedCache target_for(const Pass& pass, const TensorView& k) const;
  [[nodiscard]] AppendOptions append_options(const Pass& pass) const;

  CacheSpec spec_;
  int cache_ = 0;
  AttentionOptions options_;
  std::optional<TensorView> sinks_;
};

/// RMSNorms of q and k before their rotation: of each head, or of all the heads together.
struct QkNorm {
  checkpoint::Slice q;
  std::optional<checkpoint::Slice> k;  ///< Absent in a layer without keys of its own.
  float epsilon = 0;
  bool is_of_each_head = true;
  bool includes_values = false;  ///< Each of their heads too, with no weight.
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
  /// If there are any, their sigmoids multiply the heads' results.
  std::vector<StoredLinear> gates = {};
};

/// Multi-head, grouped-query or multi-query.
class Attention {
 public:
  /// With a `source`, it has no k and v, and takes that earlier layer's cache and options.
  Attention(Builder& builder, const StoredAttention& stored, const AttentionOptions& options,
            const Attention* source = nullptr);

  Partial operator()(Pass& pass, const Input& x) const;
  [[nodiscard]] const CachedAttention& cached() const { return attention_; }

 private:
  Linear qkv_, out_;
  int head_dim_;
  Range q_, k_, v_, gates_;        ///< This rank's heads, among the outputs of `qkv_`.
  std::optional<Norm> head_norm_;  ///< Of the first `normed_heads_`.
  int normed_heads_ = 0;
  /// Norms of all the heads, and the outputs that each takes.
  std::vector<std::pair<Norm, Range>> wide_norms_;
  CachedAttention attention_;
};

}  // namespace fulmen::layers

#include "layers/attention.h"

#include <array>

#include "core/views.h"
#include "layers/elementwise.h"
#include "ops/paged/append_kv.h"

namespace fulmen::layers {
namespace {

template <typename Options>
Options with_scales(const PagedCache& cache, const AttentionOptions& layer) {
  Options options;
  if (cache.k_pages.dtype == DType::kFloat8E4M3) {
    options.k_scale = layer.k_scale;
    options.v_scale = layer.v_scale;
  }
  return options;
}

TensorView columns_of(const TensorView& view, Range range) {
  return slice(view, 1, range.begin, range.size());
}

/// fp32, for a decode step: [B, 1, H, Dv] and [B, H, 1].
AttentionResult partial_result(Pass& pass, std::int64_t heads, int value_dim) {
  return {pass.allocate(DType::kFloat32, {pass.tokens(), 1, heads, value_dim}),
          pass.allocate(DType::kFloat32, {pass.tokens(), heads, 1})};
}

/// Cascade attention: over each run's shared pages, for all of its queries at once; over each
/// sequence's own; and then both merged.
void cascade(const TensorView& q, PagedCache cache, const PagedCache& rest,
             const SharedPrefixes& prefixes, PagedAttentionOptions options,
             const std::array<AttentionResult, 2>& parts, const TensorView& out,
             const Context& context) {
  const auto& [shared, own] = parts;
  paged_attention(one_by_one(q), rest, own.out, own.lse, options, context);
  cache.lengths = prefixes.lengths;
  options.cu_seqlens_q = prefixes.cu_seqlens;
  options.causal = false;
  options.sinks.reset();
  paged_attention(q, cache, select(swap_axes(shared.out), 0), swap_axes(merge_last(shared.lse)),
                  options, context);
  merge_attention(shared, own, {one_by_one(out), own.lse}, context);
}

void note_rope(Builder& builder, const Rope& rope, const std::string& layer) {
  builder.note("rope_theta" + layer, rope.theta);
  builder.note("the number of rotated dims" + layer, 2 * rope.frequencies.size());
  builder.note("rope_interleave" + layer, rope.interleaved);
  const std::string scaled = layer + " (see rope_parameters or rope_scaling)";
  for (const float frequency : rope.frequencies) builder.note("a frequency" + scaled, frequency);
  builder.note("attention_factor" + scaled, rope.magnitude);
  if (builder.note("llama_4_scaling_beta", rope.query_growth) != 0)
    builder.note("original_max_position_embeddings", rope.trained_context);
}

}  // namespace

CachedAttention::CachedAttention(Builder& builder, CacheSpec cache, const AttentionOptions& options,
                                 const std::optional<TensorView>& sinks)
    : spec_(cache), options_(options), sinks_(sinks) {
  spec_.window = options.window;
  if (!options.may_cascade) spec_.group = 0;
  cache_ = builder.declare(spec_);
  const std::string layer = concat(" of attention layer ", cache_);
  builder.note("sliding_window (see layer_types)" + layer, options.window);
  builder.note("the use of RoPE" + layer, options.rope.has_value());
  if (options.rope) note_rope(builder, builder.ropes[*options.rope], layer);
}

PagedCache CachedAttention::target_for(const Pass& pass, const TensorView& k) const {
  PagedCache cache = pass.batch().caches[cache_];
  if (spec_.is_latent) cache.k_pages = slice(cache.k_pages, 3, spec_.value_dim, k.shape[2]);
  return cache;
}

AppendOptions CachedAttention::append_options(const Pass& pass) const {
  const Batch& batch = pass.batch();
  auto options = with_scales<AppendOptions>(batch.caches[cache_], options_);
  options.cu_seqlens = batch.cu_seqlens;
  if (options_.rope) {
    const RopeTables& rope = batch.ropes[*options_.rope];
    options.cos = rope.cos;
    options.sin = rope.sin;
    options.interleaved = rope.interleaved;
  }
  return options;
}

void CachedAttention::append(Pass& pass, const TensorView& q, const TensorView& q_out,
                             const TensorView& k, const TensorView& v) const {
  pass.launch([&](const Context& context) {
    AppendOptions options = append_options(pass);
    if (options_.rope) {
      options.q = pass.batched(q);
      options.q_out = pass.batched(q_out);
    }
    append_kv(pass.batched(k), pass.batched(v), target_for(pass, k), options, context);
  });
}

void CachedAttention::append(Pass& pass, const TensorView& heads, const Norm& norm,
                             const TensorView& q, const TensorView& k, const TensorView& v) const {
  pass.launch([&](const Context& context) {
    AppendOptions options = append_options(pass);
    options.q = options.q_out = pass.batched(q);
    ops::norm_and_append(heads, norm.norm, pass.batched(k), pass.batched(v), target_for(pass, k),
                         options, context);
  });
}

void CachedAttention::append(Pass& pass, const TensorView& k, const TensorView& v) const {
  pass.launch([&](const Context& context) {
    append_kv(pass.batched(k), pass.batched(v), target_for(pass, k), append_options(pass), context);
  });
}

void CachedAttention::rotate(Pass& pass, const TensorView& q) const {
  pass.launch([&](const Context& context) {
    if (!options_.rope) return;
    const RopeTables& rope = pass.batch().ropes[*options_.rope];
    ops::rotate(q, rope.cos, rope.sin, pass.batch().positions, context);
  });
}

TensorView CachedAttention::attend(Pass& pass, const TensorView& q) const {
  const TensorView out = pass.activations(q.shape[1] * spec_.value_dim);
  const bool cascades = pass.batch().prefixes && spec_.may_share_prefixes();
  std::array<AttentionResult, 2> parts;
  if (cascades) {
    for (AttentionResult& part : parts) part = partial_result(pass, q.shape[1], spec_.value_dim);
  }
  pass.launch([&](const Context& context) {
    const Batch& batch = pass.batch();
    if (options_.rope && batch.ropes[*options_.rope].query_scales) {
      const TensorView rows = merge_last(q);
      ops::scale_rows(
          rows, rows,
          {.row_factors = batch.ropes[*options_.rope].query_scales, .row_ids = batch.positions},
          context);
    }
    const PagedCache& cache = batch.caches[cache_];
    auto options = with_scales<PagedAttentionOptions>(cache, options_);
    options.scale = options_.scale;
    options.softcap = options_.softcap;
    options.causal = options_.is_causal;
    if (options_.window) options.window = {*options_.window - 1, *options_.window - 1};
    options.cu_seqlens_q = batch.cu_seqlens;
    options.sinks = sinks_;
    options.batch_invariant = pass.options().batch_invariant;
    const TensorView heads = split_last(out, spec_.value_dim);
    if (cascades) {
      cascade(q, cache, batch.prefixes->rests[cache_], *batch.prefixes, options, parts, heads,
              context);
    } else {
      paged_attention(pass.batched(q), cache, pass.batched(heads), std::nullopt, options, context);
    }
  });
  return out;
}

Attention::Attention(Builder& builder, const StoredAttention& stored,
                     const AttentionOptions& options, const Attention* source)
    : head_dim_(stored.head_dim) {
  builder.note("num_attention_heads", stored.heads);
  const Range queries = builder.shard.of_heads(stored.heads);
  const Range keys = source != nullptr ? Range{} : builder.shard.of_kv_heads(stored.kv_heads);
  // For norms of all the heads, each rank computes all of q and k. That spares two exchanges.
  const std::optional<QkNorm>& norm = stored.qk_norm;
  const bool takes_all = norm && !norm->is_of_each_head;
  const Range all_q = takes_all ? Range{0, stored.heads} : queries;
  const Range all_k = takes_all ? Range{0, stored.kv_heads} : keys;
  q_ = queries + -all_q.begin;
  k_ = keys + (all_q.size() - all_k.begin);
  v_ = keys + (all_q.size() + all_k.size() - keys.begin);
  gates_ = {v_.end, v_.end + (stored.gates.empty() ? 0 : queries.size())};

  std::vector<StoredLinear> parts;
  take_rows(stored.q, all_q * head_dim_, parts);
  take_rows(stored.k, all_k * head_dim_, parts);
  take_rows(stored.v, keys * head_dim_, parts);
  take_rows(stored.gates, queries * head_dim_, parts);
  qkv_ = Linear::joined(builder, parts);
  out_ = Linear::sharded(builder, {stored.out}, queries * head_dim_);

  if (takes_all && norm->k) {
    wide_norms_ = {{Norm::rms(builder, norm->q, norm->epsilon), all_q * head_dim_},
                   {Norm::rms(builder, *norm->k, norm->epsilon), (all_k + all_q.end) * head_dim_}};
  } else if (norm) {  // With a row of weights for each head, one launch does them all.
    std::vector weights(queries.size(), norm->q);
    if (norm->k) weights.insert(weights.end(), keys.size(), *norm->k);
    normed_heads_ = norm->includes_values ? v_.end : k_.end;
    head_norm_ = Norm::rms_of_heads(builder, weights, normed_heads_, norm->epsilon);
  }
  std::optional<TensorView> sinks;
  if (stored.sinks)
    sinks = builder.parameters.vector({stored.sinks->rows(queries)}, DType::kFloat32);
  if (source != nullptr) {
    attention_ = source->attention_;
    return;
  }
  CacheSpec cache{keys.size(), head_dim_, head_dim_};
  cache.group = queries.size() / keys.size();
  attention_ = CachedAttention(builder, cache, options, sinks);
}

Partial Attention::operator()(Pass& pass, const Input& x) const {
  const TensorView qkv = qkv_(pass, x);
  const TensorView heads = split_last(qkv, head_dim_);
  const TensorView normed = columns_of(heads, {0, normed_heads_});
  // An exact trainer has the bits of a norm that runs apart.
  const bool norms_in_append = head_norm_ && !k_.empty() && !pass.options().batch_invariant;
  if (head_norm_ && !norms_in_append) head_norm_->in_place(pass, normed);
  for (const auto& [norm, outputs] : wide_norms_) norm.in_place(pass, columns_of(qkv, outputs));
  const TensorView q = columns_of(heads, q_);
  if (k_.empty()) {
    attention_.rotate(pass, q);
  } else if (norms_in_append) {
    attention_.append(pass, normed, *head_norm_, q, columns_of(heads, k_), columns_of(heads, v_));
  } else {
    attention_.append(pass, q, q, columns_of(heads, k_), columns_of(heads, v_));
  }
  const TensorView mixed = attention_.attend(pass, q);
  if (gates_.empty()) return out_.partial(pass, {mixed});
  return out_.partial(
      pass, gate_heads(pass, split_last(mixed, head_dim_), {}, columns_of(qkv, gates_ * head_dim_),
                       GateFunction::kSigmoid, out_));
}

}  // namespace fulmen::layers

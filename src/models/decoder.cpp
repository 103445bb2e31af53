#include "models/decoder.h"

#include <algorithm>
#include <utility>

#include "core/views.h"
#include "fulmen/gemm.h"
#include "fulmen/paged_attention.h"
#include "ops/layers/copy.h"
#include "ops/layers/layers.h"

namespace fulmen::models {
namespace {

/// The columns of the buffers whose size follows from this rank's tensors.
struct Widths {
  std::int64_t inner = 0;
  std::int64_t experts = 0;
  std::int64_t expert_rows = 0;  ///< What a token's choices take in the workspace.
  std::int64_t inputs = 0;       ///< The most that a layer takes.
  std::int64_t vocabulary = 0;   ///< The largest share, or 0 for a single rank.
};

Widths widths_of(const Model& model) {
  Widths widths;
  for (const Block& block : model.blocks) {
    if (const auto* mlp = std::get_if<Mlp>(&block.mlp)) {
      widths.inner =
          mlp->up.weight.values.shape[0] / (mlp->activation == Activation::kSwiglu ? 2 : 1);
    } else {
      const auto& experts = std::get<Experts>(block.mlp);
      widths.experts = experts.up.values.shape[0];
      widths.expert_rows =
          experts.options.top_k * (experts.up.values.shape[1] / 2 + model.shape.hidden);
    }
  }
  const ModelShape& shape = model.shape;
  const int mixed = model.share.of_heads(shape.heads).size() * shape.head_dim;
  widths.inputs = std::max<std::int64_t>({shape.hidden, mixed, widths.inner});
  const int ranks = model.share.size;
  if (ranks > 1) {
    widths.vocabulary =
        kernels::round_up(kernels::ceil_div(model.shape.vocabulary, ranks), Share::kUnit);
  }
  return widths;
}

}  // namespace

std::int64_t cache_bytes_per_token(const Model& model, DType dtype) {
  const ModelShape& shape = model.shape;
  const int heads = model.share.of_kv_heads(shape.kv_heads).size();
  return std::int64_t{2} * shape.layers * heads * shape.head_dim * size_of(dtype);
}

std::int64_t activation_bytes(const Model& model, const DecoderOptions& options) {
  const ModelShape& shape = model.shape;
  const Widths widths = widths_of(model);
  const std::int64_t size = size_of(model.token_table.dtype);
  const int own_heads =
      model.share.of_heads(shape.heads).size() + model.share.of_kv_heads(shape.kv_heads).size();
  const std::int64_t heads = std::int64_t{2} * own_heads * shape.head_dim;
  const std::int64_t token = (4 + 2 * size) * shape.hidden + 4 * widths.experts +
                             size * (heads + widths.inner + widths.expert_rows) +
                             (options.fp8_tokens ? widths.inputs + 4 : 0);
  const std::int64_t row =
      size * shape.hidden + 4 * (shape.vocabulary + (1 + model.share.size) * widths.vocabulary);
  const std::int64_t position = model.rope ? 8 * std::ssize(model.rope->frequencies) : 0;
  return token * options.max_tokens + row * options.max_logit_rows + position * options.positions;
}

Decoder::Decoder(const Model& model, const DecoderOptions& options, Context context)
    : model_(model),
      heads_(model.share.of_heads(model.shape.heads).size()),
      kv_heads_(model.share.of_kv_heads(model.shape.kv_heads).size()),
      collectives_(options.collectives),
      context_(std::move(context)),
      batch_invariant_(options.batch_invariant),
      fp8_tokens_(options.fp8_tokens) {
  const ModelShape& shape = model.shape;
  const Widths widths = widths_of(model);
  const DType dtype = model.token_table.dtype;
  const Device device = model.token_table.device;
  const int tokens = options.max_tokens;
  if (model.rope) rope_ = rope_tables(*model.rope, options.positions, device, context_);
  cache_ = {options.cache_dtype,
            {shape.layers, 2, options.pages, options.page_size, kv_heads_, shape.head_dim},
            device};
  stream_ = {DType::kFloat32, {tokens, shape.hidden}, device};
  normed_ = {dtype, {tokens, shape.hidden}, device};
  const bool sums_on_host = collectives_ != nullptr && device == Device::cpu();
  update_ = {sums_on_host ? DType::kFloat32 : dtype, {tokens, shape.hidden}, device};
  qkv_ = {dtype, {tokens, (heads_ + 2 * kv_heads_) * shape.head_dim}, device};
  mixed_ = {dtype, {tokens, heads_ * shape.head_dim}, device};
  if (widths.inner > 0) inner_ = {dtype, {tokens, widths.inner}, device};
  if (widths.experts > 0) routes_ = {DType::kFloat32, {tokens, widths.experts}, device};
  if (fp8_tokens_) {
    bytes_ = {DType::kFloat8E4M3, {tokens, widths.inputs}, device};
    scales_ = {DType::kFloat32, {tokens}, device};
  }
  chosen_ = {dtype, {options.max_logit_rows, shape.hidden}, device};
  logits_ = {DType::kFloat32, {options.max_logit_rows, shape.vocabulary}, device};
  if (widths.vocabulary > 0) {
    shares_ = {
        DType::kFloat32, {1 + model.share.size, options.max_logit_rows, widths.vocabulary}, device};
  }
}

void Decoder::forward(const Batch& batch) const {
  const std::int64_t tokens = batch.tokens.shape[0];
  const TensorView stream = first_rows(stream_.view(), tokens);
  const TensorView x = first_rows(normed_.view(), tokens);
  const TensorView update = first_rows(update_.view(), tokens);

  const int vocabulary = model_.shape.vocabulary;
  const Range own = model_.share.of_vocabulary(vocabulary);
  std::optional<ops::Lookup> positions;
  if (model_.position_table) positions = {*model_.position_table, batch.positions};
  ops::embedding(
      {model_.token_table, batch.tokens, batch.forwarded, own.begin, vocabulary - own.end},
      positions, stream, context_);
  add_up_ranks(stream);

  for (int layer = 0; layer < model_.shape.layers; ++layer) {
    const Block& block = model_.blocks[layer];
    const std::optional<TensorView> pending = layer > 0 ? std::optional(update) : std::nullopt;
    ops::add_and_norm(stream, pending, block.attention_norm, x, context_);
    attend(layer, batch, x, update);
    if (block.mlp_norm) {
      add_up_ranks(update);
      ops::add_and_norm(stream, update, *block.mlp_norm, x, context_);
    }
    if (const auto* mlp = std::get_if<Mlp>(&block.mlp)) {
      feed_forward(*mlp, x, update, !block.mlp_norm);
    } else {
      feed_forward(std::get<Experts>(block.mlp), x, update);
    }
    add_up_ranks(update);
  }
  ops::add_and_norm(stream, update, model_.final_norm, x, context_);
}

TensorView Decoder::logits(const Batch& batch, const TensorView& rows) const {
  const bool takes_all = rows.shape[0] == batch.tokens.shape[0];
  const TensorView chosen = first_rows((takes_all ? normed_ : chosen_).view(), rows.shape[0]);
  const TensorView logits = first_rows(logits_.view(), rows.shape[0]);
  if (!takes_all) ops::embedding({normed_.view(), rows}, std::nullopt, chosen, context_);
  if (collectives_ == nullptr) {
    project(chosen, model_.head, logits);
  } else {
    gather_logits(chosen, logits);
  }
  return logits;
}

void Decoder::gather_logits(const TensorView& chosen, const TensorView& logits) const {
  const int ranks = model_.share.size;
  const TensorView own = first_rows(select(shares_.view(), 0), chosen.shape[0]);
  const TensorView all = TensorView::contiguous(select(shares_.view(), 1).data, own.dtype,
                                                {ranks, own.shape[0], own.shape[1]}, own.device);
  project(chosen, model_.head, slice(own, 1, 0, model_.head.weight.values.shape[0]));
  collectives_->gather(own, all, context_);
  for (int rank = 0; rank < ranks; ++rank) {
    const Range tokens = Share{rank, ranks}.of_vocabulary(model_.shape.vocabulary);
    ops::copy(slice(select(all, rank), 1, 0, tokens.size()),
              slice(logits, 1, tokens.begin, tokens.size()), context_);
  }
}

void Decoder::add_up_ranks(const TensorView& values) const {
  if (collectives_ != nullptr) collectives_->sum(values, context_);
}

void Decoder::feed_forward(const Mlp& mlp, const TensorView& x, const TensorView& out,
                           bool adds) const {
  const TensorView inner = first_rows(inner_.view(), x.shape[0]);
  LinearOptions up;
  LinearOptions down;
  up.activation = mlp.activation;
  if (adds) down.residual = out;
  apply(x, mlp.up, inner, up);
  apply(inner, mlp.down, out, down);
}

void Decoder::feed_forward(const Experts& experts, const TensorView& x,
                           const TensorView& out) const {
  const TensorView routes = first_rows(routes_.view(), x.shape[0]);
  ExpertsOptions options = experts.options;
  options.batch_invariant = batch_invariant_;
  project(x, experts.router, routes);
  mixture_of_experts(x, routes, experts.up, experts.down, out, options, context_);
}

void Decoder::project(const TensorView& x, const Linear& layer, const TensorView& out,
                      LinearOptions options) const {
  options.bias = layer.bias;
  options.batch_invariant = batch_invariant_;
  linear(x, layer.weight, out, options, context_);
}

void Decoder::apply(const TensorView& x, const Linear& layer, const TensorView& out,
                    const LinearOptions& options) const {
  const Weight& weight = layer.weight;
  // `gemm` would copy a weight whose rows aren't whole chunks of 16 bytes.
  if (!fp8_tokens_ || x.shape[0] < *fp8_tokens_ || format_of(weight) != WeightFormat::kFp8 ||
      weight.values.strides[0] % 16 != 0 || x.shape[1] % 16 != 0) {
    return project(x, layer, out, options);
  }
  const TensorView bytes = TensorView::contiguous(bytes_.view().data, DType::kFloat8E4M3,
                                                  {x.shape[0], x.shape[1]}, x.device);
  const TensorView scales = first_rows(scales_.view(), x.shape[0]);
  quantize(x, {bytes, scales}, context_);

  GemmOptions product;
  product.c = options.residual;
  product.beta = options.residual ? 1 : 0;
  product.bias = layer.bias;
  product.activation = options.activation;
  product.a_scale = scales;
  if (weight.scales) {
    product.b_scale = weight.scales->rank == 2 ? swap_axes(*weight.scales) : *weight.scales;
  }
  product.batch_invariant = batch_invariant_;
  gemm(bytes, swap_axes(weight.values), out, product, context_);
}

void Decoder::attend(int layer, const Batch& batch, const TensorView& x,
                     const TensorView& out) const {
  const ModelShape& shape = model_.shape;
  const Attention& attention = model_.blocks[layer].attention;
  const TensorView qkv = first_rows(qkv_.view(), x.shape[0]);
  const TensorView mixed = first_rows(mixed_.view(), x.shape[0]);
  const TensorView heads = split_last(qkv, shape.head_dim);
  const TensorView q = slice(heads, 1, 0, heads_);
  const TensorView k = slice(heads, 1, heads_, kv_heads_);
  const TensorView v = slice(heads, 1, heads_ + kv_heads_, kv_heads_);
  const TensorView pools = select(cache_.view(), layer);
  const PagedCache cache{select(pools, 0), select(pools, 1), batch.page_table, batch.lengths};

  apply(x, attention.qkv, qkv);
  if (attention.q_norm) ops::add_and_norm(q, std::nullopt, *attention.q_norm, q, context_);
  if (attention.k_norm) ops::add_and_norm(k, std::nullopt, *attention.k_norm, k, context_);

  const bool is_packed = batch.lengths.shape[0] != x.shape[0];
  const auto batched = [&](const TensorView& view) { return is_packed ? view : one_by_one(view); };
  AppendOptions append;
  if (is_packed) append.cu_seqlens = batch.cu_seqlens;
  if (pools.dtype == DType::kFloat8E4M3) {
    append.k_scale = attention.k_scale;
    append.v_scale = attention.v_scale;
  }
  if (model_.rope) {
    append.cos = select(rope_.view(), 0);
    append.sin = select(rope_.view(), 1);
    append.interleaved = model_.rope->interleaved;
    append.q = append.q_out = batched(q);
  }
  append_kv(batched(k), batched(v), cache, append, context_);

  PagedAttentionOptions options;
  options.scale = attention.scale;
  if (attention.window) options.window.left = *attention.window - 1;
  options.cu_seqlens_q = append.cu_seqlens;
  options.k_scale = append.k_scale;
  options.v_scale = append.v_scale;
  options.sinks = attention.sinks;
  options.batch_invariant = batch_invariant_;
  paged_attention(batched(q), cache, batched(split_last(mixed, shape.head_dim)), std::nullopt,
                  options, context_);
  apply(mixed, attention.out, out);
}

}  // namespace fulmen::models

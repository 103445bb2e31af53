#include "models/decoder.h"

#include <utility>

#include "core/views.h"
#include "fulmen/gemm.h"
#include "fulmen/paged_attention.h"
#include "ops/layers.h"

namespace fulmen::models {

std::int64_t cache_bytes_per_token(const ModelShape& shape, DType dtype) {
  return std::int64_t{2} * shape.layers * shape.kv_heads * shape.head_dim * size_of(dtype);
}

std::int64_t activation_bytes(const Model& model, const DecoderOptions& options) {
  const ModelShape& shape = model.shape;
  const std::int64_t size = size_of(model.token_table.dtype);
  const std::int64_t heads = std::int64_t{2} * (shape.heads + shape.kv_heads) * shape.head_dim;
  const std::int64_t token = (4 + 2 * size) * shape.hidden + size * (heads + shape.intermediate);
  const std::int64_t row = size * shape.hidden + std::int64_t{4} * shape.vocabulary;
  const std::int64_t position = model.rope ? 8 * std::ssize(model.rope->frequencies) : 0;
  return token * options.max_tokens + row * options.max_logit_rows + position * options.positions;
}

Decoder::Decoder(const Model& model, const DecoderOptions& options, Context context)
    : model_(model), context_(std::move(context)), batch_invariant_(options.batch_invariant) {
  const ModelShape& shape = model.shape;
  const DType dtype = model.token_table.dtype;
  const Device device = model.token_table.device;
  const int tokens = options.max_tokens;
  if (model.rope) rope_ = rope_tables(*model.rope, options.positions, device, context_);
  cache_ = {options.cache_dtype,
            {shape.layers, 2, options.pages, options.page_size, shape.kv_heads, shape.head_dim},
            device};
  stream_ = {DType::kFloat32, {tokens, shape.hidden}, device};
  normed_ = {dtype, {tokens, shape.hidden}, device};
  update_ = {dtype, {tokens, shape.hidden}, device};
  qkv_ = {dtype, {tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim}, device};
  mixed_ = {dtype, {tokens, shape.heads * shape.head_dim}, device};
  inner_ = {dtype, {tokens, shape.intermediate}, device};
  chosen_ = {dtype, {options.max_logit_rows, shape.hidden}, device};
  logits_ = {DType::kFloat32, {options.max_logit_rows, shape.vocabulary}, device};
}

void Decoder::forward(const Batch& batch) const {
  const std::int64_t tokens = batch.tokens.shape[0];
  const TensorView stream = first_rows(stream_.view(), tokens);
  const TensorView x = first_rows(normed_.view(), tokens);
  const TensorView update = first_rows(update_.view(), tokens);
  const TensorView inner = first_rows(inner_.view(), tokens);

  std::optional<ops::Lookup> positions;
  if (model_.position_table) positions = {*model_.position_table, batch.positions};
  ops::embedding({model_.token_table, batch.tokens, batch.forwarded}, positions, stream, context_);

  for (int layer = 0; layer < model_.shape.layers; ++layer) {
    const Block& block = model_.blocks[layer];
    const std::optional<TensorView> pending = layer > 0 ? std::optional(update) : std::nullopt;
    ops::add_and_norm(stream, pending, block.attention_norm, x, context_);
    attend(layer, batch, x, update);

    LinearOptions up;
    LinearOptions down;
    up.activation = block.mlp.activation;
    if (block.mlp_norm) {
      ops::add_and_norm(stream, update, *block.mlp_norm, x, context_);
    } else {
      down.residual = update;
    }
    project(x, block.mlp.up, inner, up);
    project(inner, block.mlp.down, update, down);
  }
  ops::add_and_norm(stream, update, model_.final_norm, x, context_);
}

TensorView Decoder::logits(const Batch& batch, const TensorView& rows) const {
  const bool takes_all = rows.shape[0] == batch.tokens.shape[0];
  const TensorView chosen = first_rows((takes_all ? normed_ : chosen_).view(), rows.shape[0]);
  const TensorView logits = first_rows(logits_.view(), rows.shape[0]);
  if (!takes_all) ops::embedding({normed_.view(), rows}, std::nullopt, chosen, context_);
  project(chosen, model_.head, logits);
  return logits;
}

void Decoder::project(const TensorView& x, const Linear& layer, const TensorView& out,
                      LinearOptions options) const {
  options.bias = layer.bias;
  options.batch_invariant = batch_invariant_;
  linear(x, layer.weight, out, options, context_);
}

void Decoder::attend(int layer, const Batch& batch, const TensorView& x,
                     const TensorView& out) const {
  const ModelShape& shape = model_.shape;
  const Attention& attention = model_.blocks[layer].attention;
  const TensorView qkv = first_rows(qkv_.view(), x.shape[0]);
  const TensorView mixed = first_rows(mixed_.view(), x.shape[0]);
  const TensorView heads = split_last(qkv, shape.head_dim);
  const TensorView q = slice(heads, 1, 0, shape.heads);
  const TensorView k = slice(heads, 1, shape.heads, shape.kv_heads);
  const TensorView v = slice(heads, 1, shape.heads + shape.kv_heads, shape.kv_heads);
  const TensorView pools = select(cache_.view(), layer);
  const PagedCache cache{select(pools, 0), select(pools, 1), batch.page_table, batch.lengths};

  project(x, attention.qkv, qkv);
  if (attention.q_norm) ops::add_and_norm(q, std::nullopt, *attention.q_norm, q, context_);
  if (attention.k_norm) ops::add_and_norm(k, std::nullopt, *attention.k_norm, k, context_);

  const bool is_packed = batch.lengths.shape[0] != x.shape[0];
  const auto batched = [&](const TensorView& view) { return is_packed ? view : one_by_one(view); };
  AppendOptions append;
  if (is_packed) append.cu_seqlens = batch.cu_seqlens;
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
  options.batch_invariant = batch_invariant_;
  paged_attention(batched(q), cache, batched(split_last(mixed, shape.head_dim)), std::nullopt,
                  options, context_);
  project(mixed, attention.out, out);
}

}  // namespace fulmen::models

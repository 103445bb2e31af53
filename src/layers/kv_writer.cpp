#include "layers/kv_writer.h"

#include "core/views.h"

namespace fulmen::layers {

KvWriter::KvWriter(Builder& builder, const std::vector<Layer>& layers)
    : head_dim_(layers[0].stored.head_dim) {
  const Range own = builder.shard.of_kv_heads(layers[0].stored.kv_heads);
  std::vector<StoredLinear> parts;
  std::vector<checkpoint::Slice> norms;
  float epsilon = 0;
  for (const auto& [stored, cache] : layers) {
    take_rows(stored.k, own * head_dim_, parts);
    caches_.push_back(cache);
    const std::optional<QkNorm>& norm = stored.qk_norm;
    if (!norm || !norm->k) continue;
    norms.insert(norms.end(), own.size(), *norm->k);
    epsilon = norm->epsilon;
  }
  for (const Layer& layer : layers) take_rows(layer.stored.v, own * head_dim_, parts);
  projection_ = Linear::joined(builder, parts);
  if (!norms.empty())
    key_norm_ = Norm::rms_of_heads(builder, norms, static_cast<int>(norms.size()), epsilon);
}

void KvWriter::operator()(Pass& pass, const Input& x) const {
  const TensorView all = split_last(projection_(pass, x), head_dim_);
  const std::int64_t keys = all.shape[1] / 2;
  const std::int64_t heads = keys / std::ssize(caches_);
  if (key_norm_) key_norm_->in_place(pass, slice(all, 1, 0, keys));
  for (std::int64_t first = 0; const CachedAttention& cache : caches_) {
    cache.append(pass, slice(all, 1, first, heads), slice(all, 1, keys + first, heads));
    first += heads;
  }
}

LatentWriter::LatentWriter(Builder& builder, const StoredMla& stored, const CachedAttention& cache)
    : down_(Linear::joined(builder, {stored.kv_down})),
      norm_(stored.kv_norm),
      cache_(cache),
      rope_dim_(stored.rope_dim) {}

void LatentWriter::operator()(Pass& pass, const Input& x) const {
  const TensorView down = down_(pass, x);
  const TensorView latent = slice(down, 1, 0, down.shape[1] - rope_dim_);
  norm_.in_place(pass, latent);
  cache_.append(pass, one_by_one(slice(down, 1, latent.shape[1], rope_dim_)), one_by_one(latent));
}

}  // namespace fulmen::layers

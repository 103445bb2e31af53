#include "layers/mla.h"

#include "core/views.h"
#include "ops/layers/copy.h"

namespace fulmen::layers {
namespace {

/// [inputs, outputs] in the model's dtype. Applying the layer to the identity undoes any format.
TensorView plain_transpose(checkpoint::Parameters& parameters, const Linear& layer,
                           const StoredLinear& stored) {
  const TensorView plain =
      parameters.allocate(parameters.options().dtype, stored.inputs(), layer.outputs());
  const auto apply = [plain, weight = layer.weight, context = parameters.options().context] {
    const std::int64_t size = plain.shape[0];
    std::vector<float> numbers(size * size);
    for (std::int64_t i = 0; i < size; ++i) numbers[i * size + i] = 1;
    const runtime::Tensor identity(plain.dtype, {size, size}, plain.device);
    ops::copy(checkpoint::dense_view(numbers.data(), DType::kFloat32, {size, size}),
              identity.view(), context);
    linear(identity.view(), weight, plain, {}, context);
  };
  parameters.derive(apply, stored.name);
  return plain;
}

/// out[:, h] = x[:, h] weights[h], where x and out are [T, heads, dims].
void project_heads(const Pass& pass, const TensorView& x, const TensorView& weights,
                   const TensorView& out) {
  GemmOptions options;
  options.batch_invariant = pass.options().batch_invariant;
  pass.launch([&](const Context& context) {
    gemm(swap_axes(x), weights, swap_axes(out), options, context);
  });
}

}  // namespace

Mla::Mla(Builder& builder, const StoredMla& stored, AttentionOptions options)
    : heads_(builder.shard.of_heads(stored.heads).size()),
      plain_dim_(stored.plain_dim),
      rope_dim_(stored.rope_dim),
      value_dim_(stored.value_dim),
      latent_dim_(stored.kv_up.inputs()),
      q_norm_(stored.q_norm),
      kv_norm_(stored.kv_norm) {
  const Range own = builder.shard.of_heads(stored.heads);
  const StoredLinear queries = stored.q_up.rows(own * (plain_dim_ + rope_dim_));
  down_ = Linear::joined(builder, {stored.q_down.value_or(queries), stored.kv_down});
  if (stored.q_down) q_up_ = Linear::joined(builder, {queries});
  out_ = Linear::sharded(builder, {stored.out}, own * value_dim_);

  const int both = plain_dim_ + value_dim_;
  const Linear kv_up = Linear::exact(builder, {stored.kv_up.rows(own * both)});
  const TensorView by_head =
      swap_axes(split_last(plain_transpose(builder.parameters, kv_up, stored.kv_up), both));
  values_up_ = slice(by_head, 2, plain_dim_, value_dim_);
  keys_up_ = slice(by_head, 2, 0, plain_dim_);
  std::swap(keys_up_.shape[1], keys_up_.shape[2]);
  std::swap(keys_up_.strides[1], keys_up_.strides[2]);

  options.v_scale = options.k_scale;
  attention_ = {
      builder,
      {.heads = 1, .key_dim = latent_dim_ + rope_dim_, .value_dim = latent_dim_, .is_latent = true},
      options};
}

Partial Mla::operator()(Pass& pass, const Input& x) const {
  const TensorView down = down_(pass, x);
  const std::int64_t q_width = down.shape[1] - latent_dim_ - rope_dim_;
  TensorView q = slice(down, 1, 0, q_width);
  const TensorView latent = slice(down, 1, q_width, latent_dim_);
  const TensorView k_rope = slice(down, 1, q_width + latent_dim_, rope_dim_);
  kv_norm_.in_place(pass, latent);
  if (q_norm_ && q_up_) {
    q_norm_->in_place(pass, q);
    q = (*q_up_)(pass, {q});
  }
  q = split_last(q, plain_dim_ + rope_dim_);

  const TensorView absorbed =
      pass.allocate(q.dtype, {pass.tokens(), heads_, latent_dim_ + rope_dim_});
  project_heads(pass, slice(q, 2, 0, plain_dim_), keys_up_, slice(absorbed, 2, 0, latent_dim_));
  attention_.append(pass, slice(q, 2, plain_dim_, rope_dim_),
                    slice(absorbed, 2, latent_dim_, rope_dim_), one_by_one(k_rope),
                    one_by_one(latent));
  const TensorView mixed = split_last(attention_.attend(pass, absorbed), latent_dim_);
  const TensorView values = pass.allocate(q.dtype, {pass.tokens(), heads_, value_dim_});
  project_heads(pass, mixed, values_up_, values);
  return out_.partial(pass, {merge_last(values)});
}

}  // namespace fulmen::layers

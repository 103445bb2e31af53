#include "layers/gated_delta.h"

#include "core/views.h"
#include "fulmen/linear_attention.h"
#include "layers/elementwise.h"

namespace fulmen::layers {

GatedDelta::GatedDelta(Builder& builder, const StoredGatedDelta& stored)
    : key_dim_(stored.key_dim), value_dim_(stored.value_dim), norm_(stored.norm) {
  checkpoint::Parameters& parameters = builder.parameters;
  const Range key_heads = builder.shard.of_heads(stored.key_heads);
  const Range value_heads = key_heads * (stored.value_heads / stored.key_heads);
  const Range keys = key_heads * key_dim_;
  const Range values = value_heads * value_dim_;
  key_heads_ = key_heads.size();
  value_heads_ = value_heads.size();

  std::vector<StoredLinear> parts;
  take_rows(stored.q, keys, parts);
  take_rows(stored.k, keys, parts);
  take_rows(stored.v, values, parts);
  take_rows(stored.out_gate, values, parts);
  in_ = Linear::joined(builder, parts);
  // Published checkpoints leave these two unquantised, as an error in a decay compounds.
  parts.clear();
  take_rows(stored.beta, value_heads, parts);
  take_rows(stored.decay, value_heads, parts);
  beta_and_decay_ = Linear::exact(builder, parts);
  out_ = Linear::sharded(builder, {stored.out}, values);

  const int all_keys = stored.key_heads * key_dim_;
  const checkpoint::Slice& taps = stored.convolution;
  convolution_ = parameters.matrix(
      {taps.rows(keys), taps.rows(keys + all_keys), taps.rows(values + 2 * all_keys)});
  log_rate_ = parameters.vector({stored.log_rate.rows(value_heads)}, DType::kFloat32);
  decay_bias_ = parameters.vector({stored.decay_bias.rows(value_heads)}, DType::kFloat32);
  state_ = builder.declare(StateSpec{taps.column_range.size() - 1, 2 * keys.size() + values.size(),
                                     value_heads_, key_dim_, value_dim_});
}

Partial GatedDelta::operator()(Pass& pass, const Input& x) const {
  const std::int64_t keys = std::int64_t{key_heads_} * key_dim_;
  const std::int64_t values = std::int64_t{value_heads_} * value_dim_;
  const TensorView projected = in_(pass, x);
  const TensorView gates =
      pass.allocate(DType::kFloat32, {pass.tokens(), std::int64_t{2} * value_heads_});
  beta_and_decay_.write(pass, x, gates);
  const TensorView qkv = pass.activations(2 * keys + values);
  const TensorView mixed = pass.activations(values);

  const std::int64_t sequences = pass.batch().final_slots.shape[0];
  pass.count_workspace(gated_delta_rule_workspace(pass.tokens(), sequences, value_heads_));
  pass.launch([&](const Context& context) {
    const Batch& batch = pass.batch();
    const auto in_pool = [&](const TensorView& pool) {
      return RecurrentStates{pool, pool, batch.initial_slots, batch.final_slots};
    };
    causal_conv_silu(pass.batched(slice(projected, 1, 0, qkv.shape[1])), convolution_,
                     pass.batched(qkv), in_pool(batch.states[state_].convolution), batch.cu_seqlens,
                     context);
    const auto heads = [&](std::int64_t first, std::int64_t count, int dims) {
      return pass.batched(split_last(slice(qkv, 1, first, count), dims));
    };
    gated_delta_rule({.q = heads(0, keys, key_dim_),
                      .k = heads(keys, keys, key_dim_),
                      .v = heads(2 * keys, values, value_dim_),
                      .g = pass.batched(slice(gates, 1, value_heads_, value_heads_)),
                      .beta = pass.batched(slice(gates, 1, 0, value_heads_))},
                     pass.batched(split_last(mixed, value_dim_)),
                     in_pool(batch.states[state_].memory),
                     {.normalize_qk = true,
                      .gates = DeltaRuleGates{log_rate_, decay_bias_},
                      .cu_seqlens = batch.cu_seqlens,
                      .batch_invariant = pass.options().batch_invariant},
                     context);
  });
  norm_.in_place(pass, split_last(mixed, value_dim_));
  multiply(pass, mixed, slice(projected, 1, qkv.shape[1], values), GateFunction::kSilu);
  return out_.partial(pass, {mixed});
}

}  // namespace fulmen::layers

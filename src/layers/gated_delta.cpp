#include "layers/gated_delta.h"

#include "core/views.h"
#include "fulmen/linear_attention.h"
#include "layers/elementwise.h"

namespace fulmen::layers {

GatedDelta::GatedDelta(Builder& builder, const StoredGatedDelta& stored) : norm_(stored.norm) {
  checkpoint::Parameters& parameters = builder.parameters;
  const Range key_heads = builder.shard.of_heads(stored.key_heads);
  const Range value_heads = key_heads * (stored.value_heads / stored.key_heads);
  const Range keys = key_heads * stored.key_dim;
  const Range values = value_heads * stored.value_dim;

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
  beta_and_decay_ = Linear::gate(builder, parts);
  out_ = Linear::sharded(builder, {stored.out}, values);

  const int all_keys = stored.key_heads * stored.key_dim;
  const checkpoint::Slice& taps = stored.convolution;
  recurrence_ = {key_heads.size(),
                 stored.key_dim,
                 value_heads.size(),
                 stored.value_dim,
                 parameters.matrix({taps.rows(keys), taps.rows(keys + all_keys),
                                    taps.rows(values + 2 * all_keys)}),
                 parameters.vector({stored.log_rate.rows(value_heads)}, DType::kFloat32),
                 parameters.vector({stored.decay_bias.rows(value_heads)}, DType::kFloat32),
                 static_cast<int>(builder.states.size())};
  builder.declare(StateSpec{taps.column_range.size() - 1, recurrence_.channels(),
                            value_heads.size(), stored.key_dim, stored.value_dim,
                            static_cast<int>(in_.outputs()), recurrence_.log_rate,
                            recurrence_.decay_bias});
}

Partial GatedDelta::operator()(Pass& pass, const Input& x) const {
  const Batch& batch = pass.batch();
  TensorView projected, gates;
  if (batch.has_drafts) {
    projected = first_rows(batch.states[recurrence_.state].projected, pass.tokens());
    gates = first_rows(batch.states[recurrence_.state].gates, pass.tokens());
  } else {
    projected = pass.activations(in_.outputs());
    gates = pass.allocate(DType::kFloat32, {pass.tokens(), beta_and_decay_.outputs()});
  }
  beta_and_decay_.write(pass, x, gates);  // Meanwhile the larger GEMM prefetches its weights.
  in_.write(pass, x, projected);
  const TensorView mixed = recurrence_(pass, projected, gates);
  return out_.partial(pass, gate_heads(pass, split_last(mixed, recurrence_.value_dim), norm_.norm,
                                       slice(projected, 1, recurrence_.channels(), mixed.shape[1]),
                                       GateFunction::kSilu, out_));
}

TensorView GatedDelta::Recurrence::operator()(Pass& pass, const TensorView& projected,
                                              const TensorView& gates) const {
  const std::int64_t keys = std::int64_t{key_heads} * key_dim;
  const std::int64_t values = std::int64_t{value_heads} * value_dim;
  const TensorView qkv = pass.batch().has_drafts
                             ? first_rows(pass.batch().states[state].convolved, pass.tokens())
                             : pass.activations(channels());
  const TensorView mixed = pass.activations(values);

  const std::int64_t sequences = pass.batch().final_slots.shape[0];
  pass.count_workspace(gated_delta_rule_workspace(pass.tokens(), sequences, value_heads));
  pass.launch([&](const Context& context) {
    const Batch& batch = pass.batch();
    const auto in_pool = [&](const TensorView& pool) {
      return RecurrentStates{pool, pool, batch.initial_slots, batch.final_slots};
    };
    causal_conv_silu(pass.batched(slice(projected, 1, 0, channels())), convolution,
                     pass.batched(qkv), in_pool(batch.states[state].convolution), batch.cu_seqlens,
                     context);
    const auto heads = [&](std::int64_t first, std::int64_t count, int dims) {
      return pass.batched(split_last(slice(qkv, 1, first, count), dims));
    };
    // Token by token is also the quickest way through a few drafts.
    gated_delta_rule({.q = heads(0, keys, key_dim),
                      .k = heads(keys, keys, key_dim),
                      .v = heads(2 * keys, values, value_dim),
                      .g = pass.batched(slice(gates, 1, value_heads, value_heads)),
                      .beta = pass.batched(slice(gates, 1, 0, value_heads))},
                     pass.batched(split_last(mixed, value_dim)),
                     in_pool(batch.states[state].memory),
                     {.normalize_qk = true,
                      .gates = DeltaRuleGates{log_rate, decay_bias},
                      .cu_seqlens = batch.cu_seqlens,
                      .batch_invariant = pass.options().batch_invariant || batch.has_drafts},
                     context);
  });
  return mixed;
}

}  // namespace fulmen::layers

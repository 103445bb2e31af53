#include "attention.h"

#include <cstdint>

#include "call.h"
#include "fulmen/attention.h"
#include "fulmen/paged_attention.h"

namespace fulmen::python {
namespace {

/// What all of these operations have.
template <typename Options>
Options read_common_options(Call& call) {
  Options options;
  call.read_tensor_or<float>("k_scale", options.k_scale, Call::kFloat32);
  call.read_tensor_or<float>("v_scale", options.v_scale, Call::kFloat32);
  call.read("backend", options.backend);
  return options;
}

/// What dense and paged attention have.
template <typename Options>
Options read_score_options(Call& call) {
  auto options = read_common_options<Options>(call);
  call.read("cu_seqlens_q", options.cu_seqlens_q, Call::kInt32);
  call.read("causal", options.causal);
  call.read("scale", options.scale);
  call.read("window_left", options.window.left);
  call.read("window_right", options.window.right);
  call.read("softcap", options.softcap);
  call.read("alibi_slopes", options.alibi_slopes);
  call.read("sinks", options.sinks);
  return options;
}

std::optional<BlockMask> read_block_mask(Call& call) {
  BlockMask mask;
  call.read("block_queries", mask.queries);
  call.read("block_keys", mask.keys);
  call.read("block_slots", mask.slots, Call::kInt32);
  call.read("block_bits", mask.bits, Call::kInt32);
  const auto states = call.optional_tensor("block_states", "int8");
  if (!states) return std::nullopt;
  mask.states = *states;
  return mask;
}

AttentionOptions read_attention_options(Call& call) {
  auto options = read_score_options<AttentionOptions>(call);
  call.read("cu_seqlens_k", options.cu_seqlens_k, Call::kInt32);
  call.read_tensor_or<std::int64_t>("q_offset", options.q_offset, Call::kInt32);
  call.read("bias", options.bias);
  call.read("mask", options.mask, "bool");
  options.block_mask = read_block_mask(call);
  call.read("dropout", options.dropout.probability);
  call.read("dropout_seed", options.dropout.state, Call::kInt32);
  call.read_tensor_or<float>("q_scale", options.q_scale, Call::kFloat32);
  call.read("deterministic", options.deterministic);
  call.skip("out_dtype");
  return options;
}

AttentionResult read_result(Call& call, std::string_view out, std::string_view lse) {
  return {call.tensor(out), call.tensor(lse, Call::kFloat32)};
}

constexpr const char* kInputTypes = "float16, bfloat16, float32 or float8_e4m3fn";

void bind_attention(Call& call) {
  const TensorView q = call.tensor("q", kInputTypes);
  const TensorView k = call.tensor("k", kInputTypes);
  const TensorView v = call.tensor("v", kInputTypes);
  const TensorView out = call.tensor("out");
  const auto lse = call.optional_tensor("lse");
  const AttentionOptions options = read_attention_options(call);
  call.run(q.device,
           [&](const Context& context) { attention(q, k, v, out, lse, options, context); });
}

void bind_attention_backward(Call& call) {
  const TensorView q = call.tensor("q");
  const TensorView k = call.tensor("k");
  const TensorView v = call.tensor("v");
  const TensorView dout = call.tensor("dout");
  const auto dlse = call.optional_tensor("dlse", Call::kFloat32);
  const AttentionResult result = read_result(call, "out", "lse");
  const AttentionOptions options = read_attention_options(call);
  AttentionGradients gradients{call.tensor("dq"), call.tensor("dk"), call.tensor("dv")};
  call.read("dbias", gradients.dbias);
  call.read("dsinks", gradients.dsinks);
  call.skip("wants_dbias");
  call.skip("wants_dsinks");
  call.run(q.device, [&](const Context& context) {
    attention_backward(dout, dlse, q, k, v, result, gradients, options, context);
  });
}

void bind_merge_attention(Call& call) {
  const AttentionResult a = read_result(call, "out_a", "lse_a");
  const AttentionResult b = read_result(call, "out_b", "lse_b");
  const AttentionResult merged = read_result(call, "out", "lse");
  call.run(a.out.device, [&](const Context& context) { merge_attention(a, b, merged, context); });
}

void bind_merge_attention_backward(Call& call) {
  const TensorView dout = call.tensor("dout");
  const auto dlse = call.optional_tensor("dlse", Call::kFloat32);
  const AttentionResult a = read_result(call, "out_a", "lse_a");
  const AttentionResult b = read_result(call, "out_b", "lse_b");
  const AttentionResult da = read_result(call, "dout_a", "dlse_a");
  const AttentionResult db = read_result(call, "dout_b", "dlse_b");
  call.run(a.out.device, [&](const Context& context) {
    merge_attention_backward(dout, dlse, a, b, da, db, context);
  });
}

PagedCache read_cache(Call& call) {
  return {.k_pages = call.tensor("k_pages", kInputTypes),
          .v_pages = call.tensor("v_pages", kInputTypes),
          .page_table = call.tensor("page_table", Call::kInt32),
          .lengths = call.tensor("lengths", Call::kInt32)};
}

void bind_paged_attention(Call& call) {
  const TensorView q = call.tensor("q");
  const PagedCache cache = read_cache(call);
  const TensorView out = call.tensor("out");
  const auto lse = call.optional_tensor("lse");
  auto options = read_score_options<PagedAttentionOptions>(call);
  call.read("batch_invariant", options.batch_invariant);
  call.run(q.device,
           [&](const Context& context) { paged_attention(q, cache, out, lse, options, context); });
}

void bind_append_kv(Call& call) {
  const TensorView k = call.tensor("k");
  const TensorView v = call.tensor("v");
  const PagedCache cache = read_cache(call);
  auto options = read_common_options<AppendOptions>(call);
  call.read("cu_seqlens", options.cu_seqlens, Call::kInt32);
  call.read("cos", options.cos);
  call.read("sin", options.sin);
  call.read("interleaved", options.interleaved);
  call.read("q", options.q);
  call.read("q_out", options.q_out);
  call.run(k.device, [&](const Context& context) { append_kv(k, v, cache, options, context); });
}

}  // namespace

void define_attention_functions(nb::module_& module) {
  Call::define(module, "attention", bind_attention);
  Call::define(module, "attention_backward", bind_attention_backward);
  Call::define(module, "merge_attention", bind_merge_attention);
  Call::define(module, "merge_attention_backward", bind_merge_attention_backward);
  Call::define(module, "paged_attention", bind_paged_attention);
  Call::define(module, "append_kv", bind_append_kv);
}

}  // namespace fulmen::python

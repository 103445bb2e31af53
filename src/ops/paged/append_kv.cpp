// The append to a paged cache: check the arguments, choose a backend, launch.
#include "ops/paged/append_kv.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/paged/append.h"
#include "kernels/pages.h"
#include "ops/attention/head_layout.h"
#include "ops/attention/score_mod.h"
#include "ops/environment.h"
#include "ops/gpu_call.h"
#include "ops/offsets.h"
#include "ops/paged/cache.h"
#include "runtime/build.h"

namespace fulmen {
namespace {

using kernels::AppendParams;
using ops::Argument;
using ops::Checks;

void check_both_or_neither(const Checks& check, const char* first, bool has_first,
                           const char* second, bool has_second) {
  if (has_first == has_second) return;
  check.bad_value(has_first ? first : second, " came without ", has_first ? second : first,
                  "; expected both or neither");
}

kernels::HeadTensor table_of(const Checks& check, Argument table, const char* axes) {
  check.input(table);
  check.floating(table);
  check.rank(table, 2, axes);
  return {.data = table.view.data,
          .row_stride = table.view.strides[0],
          .dim_stride = table.view.strides[1],
          .dtype = table.view.dtype};
}

kernels::Rotary rotary_of(const Checks& check, const AppendOptions& options, int head_dim) {
  check_both_or_neither(check, "cos", options.cos.has_value(), "sin", options.sin.has_value());
  if (!options.cos || !options.sin) return {};
  const Argument cos{"cos", *options.cos};
  const Argument sin{"sin", *options.sin};
  const char* axes = "[positions, rotary_dim / 2]";
  const kernels::Rotary rotary{.cos = table_of(check, cos, axes),
                               .sin = table_of(check, sin, axes),
                               .positions = static_cast<int>(cos.view.shape[0]),
                               .pairs = static_cast<int>(cos.view.shape[1]),
                               .interleaved = options.interleaved};
  if (ops::is_empty(cos.view) || 2 * rotary.pairs > head_dim) {
    check.bad_value("cos has shape ", ops::shape_of(cos.view),
                    "; expected 1 or more positions and 1 to ", head_dim / 2,
                    " columns, half the head dim of k");
  }
  check.same_shape(sin, cos);
  return rotary;
}

void set_queries(const Checks& check, const AppendOptions& options, Argument k,
                 AppendParams& params) {
  check_both_or_neither(check, "q", options.q.has_value(), "q_out", options.q_out.has_value());
  if (!options.q || !options.q_out) return;
  const Argument q{"q", *options.q};
  const Argument q_out{"q_out", *options.q_out};
  const kernels::HeadShape& keys = params.shape;
  const bool packed = ops::is_packed(k.view);
  check.input(q);
  check.rank(q, k.view.rank, packed ? "[T, H, D]" : "[B, S, H, D]");
  params.q_heads = ops::head_shape(q.view).heads;
  const char* meaning = "the tokens and head dim of k";
  if (packed) {
    check.shape(q, {keys.rows, params.q_heads, keys.head_dim}, meaning);
  } else {
    check.shape(q, {keys.batch, keys.rows, params.q_heads, keys.head_dim}, meaning);
  }
  check.same_dtype(q, k);
  check.same_dtype(q_out, q);
  params.q = ops::head_tensor(q.view);
  params.q_out = ops::result_like(check, q_out, q);
}

void check_values(const Checks& check, AppendParams params, const Context& context) {
  ops::HostCopies host(check, context);
  if (!host.can_read()) return;
  if (params.cu_seqlens.data != nullptr) {
    ops::check_offsets(
        check, {"cu_seqlens", params.cu_seqlens, params.sequences, params.shape.rows}, context);
    host.bring(params.cu_seqlens.data, {{params.sequences + 1, params.cu_seqlens.stride}});
  }
  ops::bring_to_host(host, params.cache, params.sequences, params.shape.heads);
  ops::check_lengths_and_scales(check, params.cache, params.sequences, params.shape.heads);
  for (int i = 0; i < params.sequences; ++i) {
    const int length = params.cache.table.lengths[i];
    const int added = kernels::new_rows(params, i).size();
    if (length < added) {
      check.bad_value("lengths[", i, "] is ", length, "; expected at least ", added,
                      ", as it counts the new tokens");
    }
    if (added > 0 && params.rotary.pairs > 0 && length > params.rotary.positions) {
      check.bad_value("cos has ", params.rotary.positions, " positions; expected at least ", length,
                      ", which is lengths[", i, "]");
    }
    ops::check_pages(check, params.cache.table, i, {length - added, length});
  }
}

AppendParams checked_params(const Checks& check, const TensorView& k, const TensorView& v,
                            const PagedCache& cache, const AppendOptions& options) {
  const Argument keys{"k", k};
  const ops::TokenBatch batch = ops::token_batch(check, keys, "cu_seqlens", options.cu_seqlens);
  check.input({"v", v});
  check.same_dtype({"v", v}, keys);
  ops::check_values_shape(check, {"v", v}, keys);

  AppendParams params;
  params.shape = ops::head_shape(k);
  params.sequences = batch.sequences;
  params.cu_seqlens = batch.offsets;
  params.k = ops::head_tensor(k);
  params.v = ops::head_tensor(v);
  params.cache =
      ops::page_pools(check, cache, keys, batch.sequences, options.k_scale, options.v_scale);
  check.output({"k_pages", cache.k_pages});
  check.output({"v_pages", cache.v_pages});
  if (const int heads = ops::head_shape(cache.k_pages).heads; heads != params.shape.heads) {
    check.bad_value("k_pages has ", heads, " heads; expected ", params.shape.heads, ", as k has");
  }
  const int value_dim = ops::head_shape(v).head_dim;
  if (const int dim = ops::head_shape(cache.v_pages).head_dim; dim != value_dim) {
    check.bad_value("v_pages has head dim ", dim, "; expected ", value_dim, ", as v has");
  }
  params.rotary = rotary_of(check, options, params.shape.head_dim);
  set_queries(check, options, keys, params);
  return params;
}

}  // namespace

void append_kv(const TensorView& k, const TensorView& v, const PagedCache& cache,
               const AppendOptions& options, const Context& context) {
  const Checks check("append_kv", {"k", k});
  const AppendParams params = checked_params(check, k, v, cache, options);
  const int value_dim = ops::head_shape(v).head_dim;
  const Backend backend = ops::paged_backend(check, options.backend);
  check_values(check, params, context);
  if (ops::is_empty(k)) return;

  if (backend == Backend::kCpu) {
    kernels::cpu::append_kv(params, ops::cpu_threads(check, context), value_dim);
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::append_kv(params, value_dim, ops::GpuCall(check, context).launch());
  }
}

void ops::norm_and_append(const TensorView& heads, const Norm& norm, const TensorView& k,
                          const TensorView& v, const PagedCache& cache,
                          const AppendOptions& options, const Context& context) {
  if constexpr (runtime::kBuild.cuda) {
    const Checks check("norm_and_append", {"k", k});
    if (!is_empty(k) && paged_backend(check, options.backend) != Backend::kCpu) {
      const AppendParams params = checked_params(check, k, v, cache, options);
      const Argument weight{"weight", norm.weight.value()};
      check.shape(weight, {heads.shape[1], params.shape.head_dim}, "the last two axes of heads");
      const kernels::cuda::HeadNorms norms{table_of(check, weight, "[H, D]"),
                                           static_cast<int>(heads.shape[1]), norm.epsilon};
      const int value_dim = head_shape(v).head_dim;
      if (kernels::cuda::append_takes(params, value_dim, norms)) {
        return kernels::cuda::append_kv(params, value_dim, GpuCall(check, context).launch(), norms);
      }
    }
  }
  add_and_norm(heads, {}, norm, heads, context);
  fulmen::append_kv(k, v, cache, options, context);
}

}  // namespace fulmen

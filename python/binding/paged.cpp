#include "paged.h"

#include <cstddef>
#include <cstdint>

#include "call.h"
#include "fulmen/paged_attention.h"

namespace fulmen::python {
namespace {

/// The places in the tuples that fulmen/_paged_options.py builds, which start alike.
enum SharedOption : std::uint8_t {
  kCuSeqlens,
  kKScales,
  kVScales,
  kKScale,
  kVScale,
  kBackend,
  kSharedOptions,
};
enum AttentionOption : std::uint8_t {
  kCausal = kSharedOptions,
  kScale,
  kWindowLeft,
  kWindowRight,
  kBatchInvariant,
  kSinks,  ///< A plain call's tuple ends before this.
  kAlibiSlopes,
  kSoftcap,
};
enum AppendOption : std::uint8_t { kCos = kSharedOptions, kSin, kInterleaved };

nb::handle item(const nb::tuple& tuple, std::size_t place) { return tuple[place]; }

PagedCache read_cache(const Call& call, const nb::tuple& tensors) {
  constexpr const char* kPoolTypes = "float16, bfloat16, float32 or float8_e4m3fn";
  return {.k_pages = call.tensor("k_pages", tensors[0], kPoolTypes),
          .v_pages = call.tensor("v_pages", tensors[1], kPoolTypes),
          .page_table = call.tensor("page_table", tensors[2], Call::kInt32),
          .lengths = call.tensor("lengths", tensors[3], Call::kInt32)};
}

template <typename Options>
Options read_shared_options(const Call& call, const nb::tuple& tuple) {
  Options options;
  options.k_scale = call.scale("k_scale", item(tuple, kKScales), item(tuple, kKScale));
  options.v_scale = call.scale("v_scale", item(tuple, kVScales), item(tuple, kVScale));
  options.backend = call.backend(item(tuple, kBackend));
  return options;
}

PagedAttentionOptions read_attention_options(const Call& call, const nb::tuple& tuple) {
  auto options = read_shared_options<PagedAttentionOptions>(call, tuple);
  options.cu_seqlens_q =
      call.optional_tensor("cu_seqlens_q", item(tuple, kCuSeqlens), Call::kInt32);
  options.causal = nb::cast<bool>(item(tuple, kCausal));
  options.scale = Call::optional_float(item(tuple, kScale));
  options.window.left = call.optional_integer("window", item(tuple, kWindowLeft));
  options.window.right = call.optional_integer("window", item(tuple, kWindowRight));
  options.batch_invariant = nb::cast<bool>(item(tuple, kBatchInvariant));
  if (tuple.size() > kSinks) {
    options.sinks = call.optional_tensor("sinks", item(tuple, kSinks), Call::kFloats);
    options.alibi_slopes =
        call.optional_tensor("alibi_slopes", item(tuple, kAlibiSlopes), Call::kFloats);
    options.softcap = Call::optional_float(item(tuple, kSoftcap));
  }
  return options;
}

AppendOptions read_append_options(const Call& call, const nb::tuple& tuple) {
  auto options = read_shared_options<AppendOptions>(call, tuple);
  options.cu_seqlens = call.optional_tensor("cu_seqlens", item(tuple, kCuSeqlens), Call::kInt32);
  options.cos = call.optional_tensor("cos", item(tuple, kCos), Call::kFloats);
  options.sin = call.optional_tensor("sin", item(tuple, kSin), Call::kFloats);
  options.interleaved = nb::cast<bool>(item(tuple, kInterleaved));
  return options;
}

void run_paged_attention(nb::handle q, const nb::tuple& cache_tuple, nb::handle out, nb::handle lse,
                         const nb::tuple& option_tuple) {
  const Call call("paged_attention");
  const TensorView q_view = call.tensor("q", q);
  const PagedCache cache = read_cache(call, cache_tuple);
  const TensorView out_view = call.tensor("out", out);
  const auto lse_view = call.optional_tensor("lse", lse, Call::kFloat32);
  const PagedAttentionOptions options = read_attention_options(call, option_tuple);
  Call::run(q_view.device, [&](const Context& context) {
    paged_attention(q_view, cache, out_view, lse_view, options, context);
  });
}

void run_append_kv(nb::handle k, nb::handle v, const nb::tuple& cache_tuple, nb::handle q,
                   nb::handle q_out, const nb::tuple& option_tuple) {
  const Call call("append_kv");
  const TensorView k_view = call.tensor("k", k);
  const TensorView v_view = call.tensor("v", v);
  const PagedCache cache = read_cache(call, cache_tuple);
  AppendOptions options = read_append_options(call, option_tuple);
  options.q = call.optional_tensor("q", q, Call::kFloats);
  options.q_out = call.optional_tensor("q_out", q_out, Call::kFloats);
  Call::run(k_view.device,
            [&](const Context& context) { append_kv(k_view, v_view, cache, options, context); });
}

}  // namespace

void define_paged_functions(nb::module_& module) {
  using namespace nb::literals;
  module.def("paged_attention", &run_paged_attention, "q"_a, "cache"_a, "out"_a, "lse"_a.none(),
             "options"_a);
  module.def("append_kv", &run_append_kv, "k"_a, "v"_a, "cache"_a, "q"_a.none(), "q_out"_a.none(),
             "options"_a);
}

}  // namespace fulmen::python

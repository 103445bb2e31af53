// fulmen._core: the C++ operations over torch tensors. Python allocates the outputs.
#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "call.h"
#include "engine.h"
#include "fulmen/attention.h"
#include "fulmen/backend.h"
#include "gemm.h"
#include "paged.h"
#include "torch_bridge.h"

namespace fulmen::python {
namespace {

/// The places in the tuple that fulmen/_options.py builds, and fulmen/_variant.py may extend.
enum Option : std::uint8_t {
  kCuSeqlensQ,
  kCuSeqlensK,
  kQOffsets,
  kQOffset,
  kCausal,
  kScale,
  kWindowLeft,
  kWindowRight,
  kDeterministic,
  kBackend,
  kBias,  ///< A plain call's tuple ends before this.
  kSinks,
  kAlibiSlopes,
  kMask,
  kBlockStates,
  kDropoutSeed,
  kQScales,
  kKScales,
  kVScales,
  kQScale,
  kKScale,
  kVScale,
  kSoftcap,
  kDropout,
  kBlockQueries,
  kBlockKeys,
};

template <typename Item>
void read_variant(const Call& call, const Item& item, AttentionOptions& options) {
  options.bias = call.optional_tensor("bias", item(kBias), Call::kFloats);
  options.sinks = call.optional_tensor("sinks", item(kSinks), Call::kFloats);
  options.alibi_slopes = call.optional_tensor("alibi_slopes", item(kAlibiSlopes), Call::kFloats);
  options.mask = call.optional_tensor("mask", item(kMask), "bool");
  if (const auto states = call.optional_tensor("the block mask", item(kBlockStates), "int8")) {
    options.block_mask = {*states, nb::cast<std::int64_t>(item(kBlockQueries)),
                          nb::cast<std::int64_t>(item(kBlockKeys))};
  }
  options.softcap = Call::optional_float(item(kSoftcap));
  options.dropout.probability = nb::cast<double>(item(kDropout));
  options.dropout.state = call.optional_tensor("dropout_seed", item(kDropoutSeed), Call::kInt32);
  options.q_scale = call.scale("q_scale", item(kQScales), item(kQScale));
  options.k_scale = call.scale("k_scale", item(kKScales), item(kKScale));
  options.v_scale = call.scale("v_scale", item(kVScales), item(kVScale));
}

AttentionOptions read_options(const Call& call, const nb::tuple& tuple) {
  const auto item = [&tuple](Option option) -> nb::handle {
    return tuple[static_cast<std::size_t>(option)];
  };
  AttentionOptions options;
  options.cu_seqlens_q = call.optional_tensor("cu_seqlens_q", item(kCuSeqlensQ), Call::kInt32);
  options.cu_seqlens_k = call.optional_tensor("cu_seqlens_k", item(kCuSeqlensK), Call::kInt32);
  if (const auto each = call.optional_tensor("q_offset", item(kQOffsets), Call::kInt32)) {
    options.q_offset = *each;
  } else if (const auto all = call.optional_integer("q_offset", item(kQOffset))) {
    options.q_offset = *all;
  }
  options.causal = nb::cast<bool>(item(kCausal));
  options.scale = Call::optional_float(item(kScale));
  options.window.left = call.optional_integer("window", item(kWindowLeft));
  options.window.right = call.optional_integer("window", item(kWindowRight));
  options.deterministic = nb::cast<bool>(item(kDeterministic));
  options.backend = call.backend(item(kBackend));
  if (tuple.size() > kBias) read_variant(call, item, options);
  return options;
}

void run_attention(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse,
                   const nb::tuple& option_tuple) {
  const Call call("attention");
  const TensorView q_view = call.tensor("q", q);
  const TensorView k_view = call.tensor("k", k);
  const TensorView v_view = call.tensor("v", v);
  const TensorView out_view = call.tensor("out", out);
  const auto lse_view = call.optional_tensor("lse", lse, Call::kFloat32);
  const AttentionOptions options = read_options(call, option_tuple);
  Call::run(q_view.device, [&](const Context& context) {
    attention(q_view, k_view, v_view, out_view, lse_view, options, context);
  });
}

void run_attention_backward(nb::handle dout, nb::handle dlse, nb::handle q, nb::handle k,
                            nb::handle v, nb::handle out, nb::handle lse, const nb::tuple& outputs,
                            const nb::tuple& option_tuple, bool force_deterministic) {
  const Call call("attention_backward");
  const TensorView q_view = call.tensor("q", q);
  const TensorView k_view = call.tensor("k", k);
  const TensorView v_view = call.tensor("v", v);
  const TensorView dout_view = call.tensor("dout", dout);
  const auto dlse_view = call.optional_tensor("dlse", dlse, Call::kFloat32);
  const AttentionResult result{call.tensor("out", out), call.tensor("lse", lse, Call::kFloat32)};
  AttentionGradients gradients{call.tensor("dq", outputs[0]), call.tensor("dk", outputs[1]),
                               call.tensor("dv", outputs[2])};
  if (outputs.size() > 3) {
    gradients.dbias = call.optional_tensor("dbias", outputs[3], Call::kFloats);
    gradients.dsinks = call.optional_tensor("dsinks", outputs[4], Call::kFloats);
  }
  AttentionOptions options = read_options(call, option_tuple);
  options.deterministic = options.deterministic || force_deterministic;
  Call::run(q_view.device, [&](const Context& context) {
    attention_backward(dout_view, dlse_view, q_view, k_view, v_view, result, gradients, options,
                       context);
  });
}

/// The output and the LSE at `first` and `first + 1`.
AttentionResult read_result(const Call& call, const nb::tuple& tensors, std::size_t first,
                            const char* out_name, const char* lse_name) {
  return {call.tensor(out_name, tensors[first]),
          call.tensor(lse_name, tensors[first + 1], Call::kFloat32)};
}

void run_merge_attention(const nb::tuple& inputs, const nb::tuple& outputs) {
  const Call call("merge_attention");
  const AttentionResult a = read_result(call, inputs, 0, "out_a", "lse_a");
  const AttentionResult b = read_result(call, inputs, 2, "out_b", "lse_b");
  const AttentionResult merged = read_result(call, outputs, 0, "out", "lse");
  Call::run(a.out.device, [&](const Context& context) { merge_attention(a, b, merged, context); });
}

void run_merge_attention_backward(nb::handle dout, nb::handle dlse, const nb::tuple& inputs,
                                  const nb::tuple& outputs) {
  const Call call("merge_attention_backward");
  const TensorView dout_view = call.tensor("dout", dout);
  const auto dlse_view = call.optional_tensor("dlse", dlse, Call::kFloat32);
  const AttentionResult a = read_result(call, inputs, 0, "out_a", "lse_a");
  const AttentionResult b = read_result(call, inputs, 2, "out_b", "lse_b");
  const AttentionResult da = read_result(call, outputs, 0, "dout_a", "dlse_a");
  const AttentionResult db = read_result(call, outputs, 2, "dout_b", "dlse_b");
  Call::run(a.out.device, [&](const Context& context) {
    merge_attention_backward(dout_view, dlse_view, a, b, da, db, context);
  });
}

nb::list list_backends() {
  nb::list names;
  for (const Backend backend : built_backends()) names.append(name_of(backend));
  return names;
}

nb::list list_devices() {
  nb::list rows;
  for (const DeviceInfo& info : devices()) {
    const std::string device = info.device.type == Device::Type::kCuda
                                   ? "cuda:" + std::to_string(info.device.index)
                                   : "cpu";
    const nb::object backend =
        info.backend == Backend::kAuto ? nb::none() : nb::cast(name_of(info.backend));
    rows.append(
        nb::make_tuple(device.c_str(), info.description.c_str(), backend, info.problem.c_str()));
  }
  return rows;
}

void define_module(nb::module_& module) {
  using namespace nb::literals;
  route_errors_and_warnings();
  module.def("version", &version);
  module.def("built_backends", &list_backends);
  module.def("devices", &list_devices);
  module.def("connect_torch", &connect_torch, "exchange_api"_a.none(), "to_dlpack"_a,
             "current_stream"_a, "new_workspace"_a, "thread_count"_a);
  module.def("output_likeness",
             [](nb::handle q, nb::handle v) { return static_cast<int>(output_likeness(q, v)); });
  module.def("attention", &run_attention, "q"_a, "k"_a, "v"_a, "out"_a, "lse"_a.none(),
             "options"_a);
  module.def("attention_backward", &run_attention_backward, "dout"_a, "dlse"_a.none(), "q"_a, "k"_a,
             "v"_a, "out"_a, "lse"_a, "outputs"_a, "options"_a, "force_deterministic"_a);
  module.def("merge_attention", &run_merge_attention, "inputs"_a, "outputs"_a);
  module.def("merge_attention_backward", &run_merge_attention_backward, "dout"_a, "dlse"_a.none(),
             "inputs"_a, "outputs"_a);
  define_paged_functions(module);
  define_gemm_functions(module);
  define_engine(module);
}

}  // namespace
}  // namespace fulmen::python

NB_MODULE(_core, module) { fulmen::python::define_module(module); }

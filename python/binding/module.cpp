// fulmen._core: the C++ operations over torch tensors. Python allocates the outputs.
#include <nanobind/nanobind.h>

#include <string>

#include "attention.h"
#include "call.h"
#include "engine.h"
#include "fulmen/backend.h"
#include "gemm.h"
#include "layers.h"
#include "linear_attention.h"
#include "runtime/host.h"
#include "torch_bridge.h"

namespace fulmen::python {
namespace {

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
  nb::set_leak_warnings(false);  // A forked child abandons its engines, whose threads are gone.
  route_errors_and_warnings();
  module.def("version", &version);
  module.def("built_backends", &list_backends);
  module.def("usable_cores", &runtime::usable_cores);
  module.def("devices", &list_devices);
  module.def("connect_torch", &connect_torch, "exchange_api"_a.none(), "to_dlpack"_a,
             "current_stream"_a, "new_workspace"_a, "thread_count"_a);
  module.def("inspect", [](const nb::dict& tensors) { return static_cast<int>(inspect(tensors)); });
  module.def("quick_empty_like", &quick_empty_like);
  define_attention_functions(module);
  define_gemm_functions(module);
  define_layer_functions(module);
  define_linear_attention_functions(module);
  define_engine(module);
}

}  // namespace
}  // namespace fulmen::python

NB_MODULE(_core, module) { fulmen::python::define_module(module); }

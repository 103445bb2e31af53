#include "weights.h"

#include <nanobind/stl/string.h>

#include <vector>

#include "call.h"
#include "checkpoint/names.h"

namespace fulmen::python {
namespace {

/// The engine would pass over these too, but some have a dtype that no TensorView has.
bool is_needless(nb::handle pair) {
  return checkpoint::is_needless(nb::cast<std::string>(pair[0]));
}

/// Valid while the pair lives.
NamedTensor weight_of(nb::handle pair) {
  auto name = nb::cast<std::string>(pair[0]);
  const TensorView tensor =
      Call("update_weights")
          .view_of(name, nb::object(pair[1]),
                   "float32, float16, bfloat16 or a quantised checkpoint's own");
  return {std::move(name), tensor};
}

void update_weights(Engine& engine, const nb::list& pairs) {
  std::vector<NamedTensor> weights;
  for (const nb::handle pair : pairs) {
    if (!is_needless(pair)) weights.push_back(weight_of(pair));
  }
  const nb::gil_scoped_release no_gil;
  engine.update_weights(weights);
}

void stream_weights(Engine& engine, nb::handle pairs) {
  nb::object pair;
  const WeightSource source = [&]() -> std::optional<NamedTensor> {
    const nb::gil_scoped_acquire gil;
    do {
      pair.reset();
      pair = nb::steal(PyIter_Next(pairs.ptr()));
    } while (pair.is_valid() && is_needless(pair));
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    return pair.is_valid() ? std::optional(weight_of(pair)) : std::nullopt;
  };
  const nb::gil_scoped_release no_gil;
  engine.update_weights(source);
}

void load_weights(Engine& engine, const nb::bytes& folder) {
  const std::filesystem::path path = std::string(folder.c_str(), folder.size());
  const nb::gil_scoped_release no_gil;
  engine.update_weights(path);
}

void wake_up(Engine& engine, bool weights, bool kv_cache) { engine.wake_up({weights, kv_cache}); }

}  // namespace

void define_weight_methods(nb::class_<Engine>& engine) {
  using namespace nb::literals;
  using NoGil = nb::call_guard<nb::gil_scoped_release>;
  engine.def("update_weights", &update_weights, "weights"_a)
      .def("stream_weights", &stream_weights, "weights"_a)
      .def("load_weights", &load_weights, "folder"_a)
      .def("sleep", &Engine::sleep, "level"_a, NoGil())
      .def("wake_up", &wake_up, "weights"_a, "kv_cache"_a, NoGil())
      .def("is_sleeping", &Engine::is_sleeping);
}

}  // namespace fulmen::python

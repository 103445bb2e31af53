// The functions of fulmen._core for the engine's small operations, which a trainer calls to get the
// engine's bits.
#pragma once

#include <nanobind/nanobind.h>

namespace fulmen::python {

void define_layer_functions(nanobind::module_& module);

}  // namespace fulmen::python

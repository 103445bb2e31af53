// The functions of fulmen._core for linear attention.
#pragma once

#include <nanobind/nanobind.h>

namespace fulmen::python {

void define_linear_attention_functions(nanobind::module_& module);

}  // namespace fulmen::python

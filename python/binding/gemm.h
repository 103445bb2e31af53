// The functions of fulmen._core that multiply and quantise matrices.
#pragma once

#include <nanobind/nanobind.h>

namespace fulmen::python {

void define_gemm_functions(nanobind::module_& module);

}  // namespace fulmen::python

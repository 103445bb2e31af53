// The functions of fulmen._core that work on a paged cache.
#pragma once

#include <nanobind/nanobind.h>

namespace fulmen::python {

void define_paged_functions(nanobind::module_& module);

}  // namespace fulmen::python

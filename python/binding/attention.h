// The bindings of attention: dense, merged and paged.
#pragma once

#include <nanobind/nanobind.h>

namespace fulmen::python {

void define_attention_functions(nanobind::module_& module);

}  // namespace fulmen::python

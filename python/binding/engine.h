// fulmen._core.Engine, which needs no torch.
#pragma once

#include <nanobind/nanobind.h>

namespace fulmen::python {

void define_engine(nanobind::module_& module);

}  // namespace fulmen::python

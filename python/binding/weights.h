// The Engine's methods for a trainer: weight updates, sleep and waking.
#pragma once

#include <nanobind/nanobind.h>

#include "fulmen/engine.h"

namespace fulmen::python {

void define_weight_methods(nanobind::class_<Engine>& engine);

}  // namespace fulmen::python

// What the process's surroundings decide. Each is read once, when it is first needed.
#pragma once

#include <string_view>

#include "fulmen/tensor.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// FULMEN_BACKEND, or empty.
std::string_view backend_variable();

/// Whether FULMEN_CHECK asks for values on the GPU to be checked, at the cost of a wait.
bool checks_gpu_values();

/// The threads that a CPU kernel gets: at least 1.
int cpu_threads(const Checks& check, const Context& context);

}  // namespace fulmen::ops

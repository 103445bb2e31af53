// Picks variants that are still being compared.
#pragma once

#include <cstdlib>

namespace fulmen::kernels::cuda {

inline int tuning(const char* name, int usual) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : usual;
}

}  // namespace fulmen::kernels::cuda

#pragma once
#include <cstdlib>
inline int KNOB(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : fallback;
}

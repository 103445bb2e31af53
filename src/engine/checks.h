// The check of an option's range.
#pragma once

#include "core/text.h"

namespace fulmen::engine {

/// Returns the value. NaN is in no range.
template <typename T>
T checked(const char* name, T value, T least, T most) {
  if (value >= least && value <= most) return value;
  refuse(name, " is ", value, "; expected ", least, " to ", most);
}

}  // namespace fulmen::engine

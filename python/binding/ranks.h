// Ranks whose collectives are a Python object's.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "fulmen/ranks.h"

namespace fulmen::python {

/// `group` has `rank`, `size`, `broadcast(bytes)` and `gather(own, all)`, which take memoryviews.
/// It is given a `check` to call.
std::shared_ptr<Ranks> ranks_of(nanobind::handle group);

}  // namespace fulmen::python

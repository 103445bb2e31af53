#pragma once

#include "kernels/params/reorder.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// There is at least one row.
void reorder(const ReorderParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

#pragma once

#include "kernels/params/reorder.h"

namespace fulmen::kernels::cpu {

void reorder(const ReorderParams& params, int threads);

}  // namespace fulmen::kernels::cpu

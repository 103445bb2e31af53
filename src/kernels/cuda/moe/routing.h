// The kernels that send tokens to their experts and bring the results back, on any GPU.
#pragma once

#include "kernels/params/routing.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void route(const Routing& routing, const Launch& launch);
/// Copies to each row of `to` the row of `x` that the routing names for it. Both have 16 bits.
void gather(const Routing& routing, const Matrix& x, const Matrix& to, int columns,
            const Launch& launch);
void combine(const CombineParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

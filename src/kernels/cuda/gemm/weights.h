// The kernels for 4-bit weights and for experts, which every GPU runs.
#pragma once

#include "kernels/params/routing.h"
#include "kernels/params/weight_gemm.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Whether the tensor cores take the GEMM: `a` has 16 bits, and both operands are read along K in
/// aligned pieces of 16 bytes.
bool suits_tensor_cores(const WeightGemmParams& params);

/// Whether `weight_gemm` is faster than Hopper's own kernels, and may stand in for them.
bool prefers_gemv(const WeightGemmParams& params);

/// A row's bits never depend on the other rows.
void weight_gemm(const WeightGemmParams& params, const Launch& launch);

void quantize_fp4(const QuantizeFp4Params& params, const Launch& launch);
void route(const Routing& routing, const Launch& launch);
/// Copies to each row of `to` the row of `x` that the routing names for it. Both have 16 bits.
void gather(const Routing& routing, const Matrix& x, const Matrix& to, int columns,
            const Launch& launch);
void combine(const CombineParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

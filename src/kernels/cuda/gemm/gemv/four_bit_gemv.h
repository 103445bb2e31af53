// GEMMs of a few rows with a dense 4-bit weight.
#pragma once

#include "kernels/cuda/gemm/plan.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {
namespace strips {

inline constexpr int kMostTokens = 8;
inline constexpr int kMostWarps = 16;
inline constexpr int kStripRows = 16;
/// A plan's K tiles have so many elements.
inline constexpr int kStepK = 128;
#ifndef X_STAGES
#define X_STAGES 5
#endif
inline constexpr int kStages = X_STAGES;

inline std::int64_t shared_bytes(const GemmParams& params, int warps) {
  return warps * kStages * kStripRows * kStepK / 2 +
         std::int64_t{2} * params.m * round_up(params.k, kStepK);
}

}  // namespace strips

/// The GEMV kernel's tensor cores can read the operands. A block has `tile_n` rows of the weight,
/// in strips whose K is split between `splits` warps.
void four_bit_gemv(const GemmParams& params, const GemmPlan& plan, const Launch& launch);

}  // namespace fulmen::kernels::cuda

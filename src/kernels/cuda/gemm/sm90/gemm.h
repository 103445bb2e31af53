// GEMM on Hopper.
#pragma once

#include "kernels/cuda/gemm/plan.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm90 {

/// Runs a plan for kLargeM, kMediumM, kSmallM or kTinyM.
void gemm(const GemmParams& params, const cuda::GemmPlan& plan, void* workspace,
          const cuda::Launch& launch);

/// Both operands are of type T, where float stands for TF32. Only 16-bit and FP8 ones may have
/// groups. CMake compiles each launcher for each T as a unit of its own.
template <typename T>
void launch_large_m(const GemmParams& params, const cuda::GemmPlan& plan, void* workspace,
                    const cuda::Launch& launch);

/// The same with no groups and a plain result, for T of 16 bits or FP8.
template <typename T>
void launch_medium_m(const GemmParams& params, const cuda::GemmPlan& plan,
                     const cuda::Launch& launch);

/// Both are of type T, with no groups; or T has 16 bits and b fewer. `a` has stride 1 along K.
template <typename T>
void launch_small_m(const GemmParams& params, const cuda::GemmPlan& plan,
                    const cuda::Launch& launch);

/// The same for T of 16 bits, and b of integers in groups.
template <typename T>
void launch_small_m_integers(const GemmParams& params, const cuda::GemmPlan& plan,
                             const cuda::Launch& launch);

/// For a plan from tiny_m/plan.h.
template <typename T>
void launch_tiny_m(const GemmParams& params, const cuda::GemmPlan& plan,
                   const cuda::Launch& launch);

/// What a flag of split-K holds when it is up (large_m/partial_sums.cuh).
std::uint64_t ready_flag();

}  // namespace fulmen::kernels::sm90

// GEMM on every GPU but Hopper.
#pragma once

#include <cstdint>

#include "kernels/cuda/gemm/sm80/config.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::sm80 {

/// Runs a plan for kSm80. The GPU has tensor cores for the operands' dtype.
void gemm(const GemmParams& params, const GemmPlan& plan, void* workspace,
          const cuda::Launch& launch);

struct GemmArguments {
  GemmParams params;
  GemmPlan plan;
  cuda::TileOrder order;
  Divisor splits;
  int across;                   ///< In tiles.
  std::uint32_t* partial_sums;  ///< [split tile, split, token, weight]
  bool transposed_a, transposed_b;
  cuda::RowEpilogueOptions epilogue;
};

/// Both operands are of type T, where float stands for TF32. CMake compiles each launcher for each
/// T as a unit of its own.
template <typename T>
void launch_gemm(const GemmArguments& arguments, const cuda::Launch& launch);

/// T has 16 bits, and b has 8 or 4.
template <typename T>
void launch_dequantizing_gemm(const GemmArguments& arguments, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm80

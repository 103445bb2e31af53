// What the GEMM kernels are given, and their launchers. CMake compiles each launcher for
// each type of a as a unit of its own.
#pragma once

#include <cstdint>

#include "kernels/cuda/gemm/sm80/plan.h"

namespace fulmen::kernels::sm80 {

struct GemmArguments {
  GemmParams params;
  GemmPlan plan;
  cuda::TileOrder order;
  Divisor splits;
  std::uint32_t* partial_sums;  ///< [tile, split, token, weight], when the sum is split.
  bool transposed_a, transposed_b;
  bool integer_sums;
  bool out_in_fours, c_in_fours;
};

/// Both operands are of type T, where float stands for TF32.
template <typename T>
void launch_gemm(const GemmArguments& arguments, const cuda::Launch& launch);

/// T has 16 bits, and b has 8.
template <typename T>
void launch_dequantizing_gemm(const GemmArguments& arguments, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm80

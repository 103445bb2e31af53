// How a GEMM is cut into tasks, and which way a task multiplies.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/isa.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cpu {

/// With `batch_invariant`, kStreamedSums adds each sum's elements in the order of kPacked.
/// kStreamedDots has an order of its own, so it then takes any number of rows. kPackedPairs has
/// one too, and is then never taken.
enum class GemmWay : std::uint8_t {
  kPacked,        ///< Blocks of b are converted to fp32 panels first.
  kPackedPairs,   ///< Both operands are packed as pairs of bf16, for the CPU's dot instruction.
  kStreamedDots,  ///< b is read in place along K.
  kStreamedSums,  ///< b is read in place along N.
};

/// The block of b that kPacked converts at a time. A few vectors' width of it stay in the L1 cache.
inline constexpr int kPackedDepth = 256;
inline constexpr int kPanelColumns = 64;

/// A task owns `rows` x `columns` of one matrix of the result, and sums `depth` elements at a time.
struct GemmPlan {
  GemmWay way = GemmWay::kPacked;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int threads = 1;
  /// Whether the blocks of K are multiplied first, by tasks of their own. The bits stay the same.
  bool splits_k = false;
};

GemmPlan plan_gemm(const GemmParams& params, const Isa& isa, int threads);

}  // namespace fulmen::kernels::cpu

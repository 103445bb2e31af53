// Chooses the GPU kernel for a GEMM, its tile and its split-K. Plain functions, which need no GPU.
//
// Every plan that can run the problem is a candidate. A cost model of waves, bytes and operations
// estimates each one's time, and the least wins. So a plan depends on nothing but the problem and
// the device, and a result has the same bits on every run.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/cuda/gemm/plan.h"

namespace fulmen::ops {

using kernels::cuda::GemmKernel;
using kernels::cuda::GemmPlan;

struct GemmDevice {
  bool sm90 = false;  ///< Whether the backend is Hopper's.
  int multiprocessors = 0;
  int architecture = 0;
  int shared_bytes = 0;  ///< The most that a block may have.
};

struct GemmCandidate {
  GemmPlan plan;
  float cycles = 0;
};
using GemmCandidates = std::vector<GemmCandidate>;

/// Never empty. With `batch_invariant`, all of them give the same bits.
GemmCandidates gemm_candidates(const kernels::GemmParams& params, const GemmDevice& device);

GemmPlan plan_gemm(const kernels::GemmParams& params, const GemmDevice& device);

/// Whether a GEMM with block scales is faster if its weight is dequantised to workspace once, for
/// the 16-bit kernels, than with the kernels that dequantise it again for every few rows.
bool dequantizes_first(const kernels::GemmParams& params, const GemmDevice& device);
/// The GEMM that then runs, with its dense weight [n, k] at `weight`. It keeps the rows' scales.
kernels::GemmParams dequantized(kernels::GemmParams params, void* weight);
std::size_t dequantized_bytes(const kernels::GemmParams& params);
/// No more workspace is spent on that.
inline constexpr std::size_t kMostDequantizedBytes = std::size_t{960} << 20;

// Each backend's part, for operands that its tensor-core kernels can read.
GemmCandidates sm90_candidates(const kernels::GemmParams& params, const GemmDevice& device);
GemmCandidates sm80_candidates(const kernels::GemmParams& params, const GemmDevice& device);

}  // namespace fulmen::ops

#include "ops/gemm/plan.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/gemm/gemv/gemv.h"
#include "kernels/cuda/gemm/sm90/config.h"
#include "kernels/cuda/gemm/sm90/tiny_m/plan.h"

namespace fulmen::ops {
namespace {

namespace cuda = kernels::cuda;
using cuda::OperandLayout;
using kernels::GemmParams;

bool tensor_cores_read_dense(const GemmParams& params) {
  const auto fits = [&](const kernels::Matrix& operand, int rows) {
    const OperandLayout layout = cuda::layout_of(params, operand, rows);
    return params.is_k_grouped() ? layout == OperandLayout::kTransposed
                                 : layout != OperandLayout::kUnreachable;
  };
  return cuda::wants_tensor_cores(params) && fits(params.a, params.m) && fits(params.b, params.n);
}

/// For a weight with blocks or groups.
bool tiles_read(const GemmParams& params, const GemmDevice& device) {
  const bool fits = size_of(params.a.dtype) == 2 || params.a.dtype == DType::kFloat8E4M3;
  if (params.k == 0 || !fits || params.sources.data != nullptr ||
      cuda::layout_of(params, params.a, params.m) != OperandLayout::kPlain ||
      !cuda::reads_in_place(kernels::sm90::as_stored(params), params.b, params.n)) {
    return false;
  }
  if (!params.has_blocks()) return true;
  if (!device.sm90) return params.is_packed() && cuda::gemv_uses_tensor_cores(params);
  if (params.has_integer_groups()) {
    return params.block_scales.column_stride == 1 || params.format.group == params.k;
  }
  // A lane reads the block scales of 64 elements at once.
  const kernels::Matrix& scales = params.block_scales;
  const auto places =
      reinterpret_cast<std::intptr_t>(scales.data) | scales.batch_stride | scales.row_stride;
  return params.k % 64 == 0 && scales.column_stride == 1 &&
         places % (64 / params.format.group) == 0;
}

/// Whether the GEMV kernel is faster than the tiled ones, and may stand in for them.
bool prefers_gemv(const GemmParams& params, const GemmDevice& device) {
  if (!cuda::gemv_uses_tensor_cores(params)) return false;
  // The two sum in different orders, so `batch_invariant` keeps to one: on sm80 to that for decode.
  if (params.batch_invariant) return !device.sm90;
  if (!device.sm90) return params.is_grouped() ? params.has_small_groups() : params.m <= 16;
  // Its narrow tiles fill the GPU even when only a few groups have rows.
  constexpr int kMostGroupedRows = 32;
  if (params.is_grouped()) return params.has_small_groups() && params.m <= kMostGroupedRows;
  // Every tile reads all of a, which soon costs more than the weights.
  constexpr int kMostRows = 8;
  // Only blocks that all start at once hide their first reads behind the kernel before.
  constexpr int kMostColumns = 8192;
  // A block has only a step in flight, so a long K is faster through TMA.
  constexpr int kMostK = 8192;
  return params.m <= kMostRows && params.n <= kMostColumns && params.k <= kMostK;
}

GemmCandidates general_candidates(const GemmParams& params, const GemmDevice& device) {
  if (params.has_blocks() || params.is_grouped()) {
    if (!tiles_read(params, device) || prefers_gemv(params, device)) {
      return {{{.kernel = GemmKernel::kGemv}}};
    }
  } else if (!tensor_cores_read_dense(params)) {
    return {{{.kernel = GemmKernel::kSimt}}};
  }
  return device.sm90 ? sm90_candidates(params, device) : sm80_candidates(params, device);
}

}  // namespace

GemmCandidates gemm_candidates(const GemmParams& params, const GemmDevice& device) {
  GemmCandidates all = general_candidates(params, device);
  if (!device.sm90) return all;
  // The tiny-M kernel has the others' bits if they sum 16-bit operands in one part.
  const GemmPlan& other = all.front().plan;
  if (params.batch_invariant &&
      (size_of(params.a.dtype) != 2 || other.splits * other.serial_splits > 1)) {
    return all;
  }
  if (const auto plan = kernels::sm90::tiny_m_plan(params, device.multiprocessors))
    all.insert(all.begin(), {*plan, 0});  // It offers none where it would lose.
  return all;
}

GemmPlan plan_gemm(const GemmParams& params, const GemmDevice& device) {
  return std::ranges::min(gemm_candidates(params, device), {}, &GemmCandidate::cycles).plan;
}

bool dequantizes_first(const GemmParams& params, const GemmDevice& device) {
  // The two ways sum in different orders. And experts seldom have enough rows each.
  if (!params.has_blocks() || params.batch_invariant || params.is_grouped() || params.k == 0 ||
      !cuda::gemv_uses_tensor_cores(params) || !cuda::reads_in_place(params, params.a, params.m) ||
      dequantized_bytes(params) > kMostDequantizedBytes) {
    return false;
  }
  // Times are for one weight, in those of the 16-bit kernel for one row. Fitted on an H100.
  const float byte = 125;
  const float tiled = params.is_packed() ? (device.sm90 ? 1.085F : 1.7F) : 1.35F;
  const float slowdown = device.sm90 || params.is_packed() ? tiled : 3;
  const auto stored = 1 / static_cast<float>(params.format.packing);
  const float rows = static_cast<float>(params.batch) * static_cast<float>(params.m);
  return (stored + 2) * byte + std::max(2 * byte, rows) < slowdown * rows;
}

GemmParams dequantized(GemmParams params, void* weight) {
  params.b = {weight, 0, params.k, 1, params.a.dtype};
  params.format = {};
  params.block_scales = {};
  return params;
}

std::size_t dequantized_bytes(const GemmParams& params) {
  return std::size_t{2} * params.n * params.k;
}

}  // namespace fulmen::ops

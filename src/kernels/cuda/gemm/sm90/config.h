// The tiles that Hopper's GEMM kernels are compiled for.
#pragma once

#include "kernels/cuda/gemm/plan.h"

namespace fulmen::kernels::sm90 {

using cuda::column_tiles;
using cuda::GemmPlan;
using cuda::kKTileBytes;
using cuda::lies_in_runs;
using cuda::split_k_tiles;
using cuda::TileOrder;

/// TMA moves an operand in panels: 64 rows by one K tile, or the transpose of that.
inline constexpr int kPanelRows = 64;
inline constexpr int kPanelBytes = kPanelRows * kKTileBytes;

/// Hopper accumulates FP8 with about 14 bits, which drifts over a long K. So the accumulator is
/// promoted to fp32 after this many K tiles, or after each when it has scales of its own.
inline constexpr int kFp8Span = 2;

/// A tile of the large-M kernel has 64 rows for each consumer warpgroup.
struct GemmTile {
  int groups = 0;
  int columns = 0;
  int stages = 0;
  /// A warp's buffers for 64 columns of results. With one for each panel it never waits for a
  /// store.
  int buffers = 0;

  [[nodiscard]] constexpr int rows() const { return groups * kPanelRows; }
};

inline constexpr GemmTile kGemmTiles[] = {
    {2, 256, 4, 2}, {2, 128, 6, 2}, {1, 128, 8, 2}, {2, 192, 4, 3}};
/// Grouped GEMMs have only the first two.
inline constexpr int kGroupedTiles = 2;
/// The only one with registers for serial splits, and for int8 with scales along K.
inline constexpr int kPromotingTile = 1;

/// The small-M kernel takes 128 rows of b. Its rows of a are chosen at launch, up to the capacity
/// that it was compiled for.
inline constexpr int kSmallMWeights = 2 * kPanelRows;
inline constexpr int kLargestCluster = 8;

constexpr int small_m_capacity(int tokens) { return tokens <= 16 ? 16 : round_up(tokens, 64); }
/// Blocks on a multiprocessor.
constexpr int small_m_neighbours(int stage_bytes) { return stage_bytes <= 24 * 1024 ? 2 : 1; }
constexpr int small_m_stages(int stage_bytes) {
  return 224 * 1024 / small_m_neighbours(stage_bytes) / stage_bytes;
}
inline constexpr int kLargestCapacity = 256;
/// The largest capacity of a kernel that dequantises 8 bits, or that applies scales along K.
inline constexpr int kScaledCapacity = 128;
/// Of any other, by the operands' dtype. Only those of 16 bits and FP8 may have a tile lower than
/// its capacity, in steps of 16.
constexpr int small_m_limit(DType dtype) {
  if (size_of(dtype) == 2) return kLargestCapacity;
  return dtype == DType::kFloat8E4M3 ? 192 : 128;
}

/// The medium-M kernel has from so many rows of a to kLargestCapacity, in steps of 16; or of 32
/// if a is transposed, which then comes in whole panels.
inline constexpr int kLeastMediumM = 32;
inline constexpr int kMediumMRingBytes = 194 * 1024;
inline constexpr int kMediumMStages = 16;  ///< At most.
constexpr int medium_m_stage_bytes(int tile_m, int tile_n, bool transposed) {
  return (tile_n + (transposed ? round_up(tile_m, kPanelRows) : tile_m)) * kKTileBytes;
}

inline HeadTensor result_tensor(const Matrix& out) {
  return {out.data, out.batch_stride, out.row_stride, 0, out.column_stride, out.dtype};
}
inline HeadShape result_shape(const GemmParams& params) {
  return {params.batch, params.m, 1, params.out_columns()};
}
/// TMA stores whole 16-byte chunks, even at the end of a row.
inline bool stores_by_tma(const GemmParams& params) {
  return cuda::is_plain_16_bit(result_tensor(params.out), result_shape(params));
}
inline bool has_scale_bias(const GemmParams& params) {
  return params.alpha != 1.0F || params.bias.data != nullptr || params.a_scale.is_set() ||
         params.b_scale.is_set();
}
/// Whether the epilogue has nothing but scales and a bias, and TMA stores a's dtype, or bf16 from
/// FP8.
inline bool has_plain_result(const GemmParams& params) {
  const DType usual = params.a.dtype == DType::kFloat8E4M3 ? DType::kBFloat16 : params.a.dtype;
  return params.out.dtype == usual && stores_by_tma(params) &&
         params.activation == Activation::kNone && params.c.data == nullptr;
}

/// The row of b at which one of a tile's panels starts. When gated, the second half of the panels
/// are the up projections of the first half.
FULMEN_HOST_DEVICE int panel_row(const GemmParams& params, int tile, int panel, int panels) {
  if (!params.is_gated()) return (tile * panels + panel) * kPanelRows;
  const int gates = panels / 2;
  return (tile * gates + panel % gates) * kPanelRows + panel / gates * (params.n / 2);
}

/// b as TMA sees it: with a matrix for each group, and K counted in stored values.
inline GemmParams as_stored(GemmParams params) {
  params.batch *= params.groups;
  params.k /= params.format.packing;
  return params;
}

}  // namespace fulmen::kernels::sm90

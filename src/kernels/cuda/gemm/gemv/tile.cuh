// A block's tile of a WeightGemmParams, and how it reads ahead in the weight.
#pragma once

#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/fp4.h"
#include "kernels/params/weight_gemm.h"

namespace fulmen::kernels::cuda {

inline constexpr int kWeightWarps = 8;
inline constexpr int kWeightRows = 32;

struct WeightTile {
  int group;
  Range rows;  ///< Of the result.
  int column;

  /// With SwiGLU, 16 gates and then their partners. Rows past the end repeat the last.
  FULMEN_DEVICE int weight_row(const WeightGemmParams& params, int i) const {
    const int last = params.out_columns() - 1;
    if (params.activation != Activation::kSwiglu) return min(column + i, last);
    return min(column + i % 16, last) + i / 16 * params.out_columns();
  }
  /// Of the weight, or of its blocks' scales.
  FULMEN_DEVICE const std::uint8_t* start_of(const Matrix& matrix, int row) const {
    return static_cast<const std::uint8_t*>(matrix.data) +
           matrix.offset(group, row, 0) * size_of(matrix.dtype);
  }
  FULMEN_DEVICE std::int64_t a_offset(const WeightGemmParams& params, int i) const {
    return params.a.offset(0, params.source_of(min(rows.begin + i, rows.end - 1)), 0);
  }
};

/// Asks L2 for a tile's weights some steps before the warps load them, so that memory has more in
/// flight than registers could hold.
class ReadAhead {
 public:
  /// Asks for all the scales of 4-bit weights.
  FULMEN_DEVICE ReadAhead(const WeightGemmParams& params, const WeightTile& tile) {
    const int row = tile.weight_row(params, static_cast<int>(threadIdx.x) / kWeightWarps);
    const int own = static_cast<int>(threadIdx.x) % kWeightWarps * kOwnBytes;
    const std::uint8_t* values = tile.start_of(params.b, row);
    next_ = values + own;
    end_ = values +
           (params.has_4_bits() ? params.k / 2 : std::int64_t{params.k} * size_of(params.b.dtype));
    if (!params.has_4_bits() || params.block_scales.column_stride != 1) return;
    const std::uint8_t* scales = tile.start_of(params.block_scales, row);
    const int count = params.k / fp4::block_size(params.block_scales.dtype);
#pragma unroll 1
    for (int i = own; i < count; i += kStepBytes) prefetch_at(scales + i);
  }

  FULMEN_DEVICE void advance(int steps) {
#pragma unroll 1
    for (int i = 0; i < steps; ++i, next_ += kStepBytes) {
      if (next_ < end_) prefetch_at(next_);
    }
  }

 private:
  static constexpr int kOwnBytes = 64;
  /// What the block's warps take of each row at a step.
  static constexpr int kStepBytes = kOwnBytes * kWeightWarps;

  const std::uint8_t *next_, *end_;
};

}  // namespace fulmen::kernels::cuda

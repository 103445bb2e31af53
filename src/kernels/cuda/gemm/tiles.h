// What the tensor-core GEMMs of every GPU share: which operands they read, and their tiles.
#pragma once

#include <climits>
#include <cstdint>

#include "core/text.h"
#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/divisor.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::cuda {

/// A K tile has so many bytes of every row of b.
inline constexpr int kKTileBytes = 128;

inline int k_tile_count(const GemmParams& params) {
  return ceil_div(params.k / params.format.packing, kKTileBytes / size_of(params.b.dtype));
}

/// False for fp32 without TF32, and when k is 0.
inline bool wants_tensor_cores(const GemmParams& params) {
  if (params.k == 0) return false;
  return params.a.dtype != DType::kFloat32 ||
         (params.allow_tf32 && params.b.dtype == DType::kFloat32);
}

enum class OperandLayout : std::uint8_t {
  kUnreachable,
  kPlain,       ///< K has stride 1.
  kTransposed,  ///< M or N has.
};

/// An operand can be read in place when its address and strides are multiples of 16 bytes, but for
/// one unit stride.
inline OperandLayout layout_of(const GemmParams& params, const Matrix& operand, int rows) {
  const auto fits = [&](std::int64_t stride, int count) {
    return count <= 1 || stride_fits(stride * size_of(operand.dtype));
  };
  if (reinterpret_cast<std::uintptr_t>(operand.data) % kChunkAlignment != 0 ||
      !fits(operand.batch_stride, params.batch)) {
    return OperandLayout::kUnreachable;
  }
  if ((operand.column_stride == 1 || params.k == 1) && fits(operand.row_stride, rows)) {
    return OperandLayout::kPlain;
  }
  // Only 16-bit operands can be transposed. A load must start on 16 bytes, as the up projection's
  // may not.
  const bool starts_fit = !params.is_gated() || rows != params.n || fits(rows / 2, 2);
  const bool transposes = size_of(params.b.dtype) == 2 && starts_fit &&
                          (operand.row_stride == 1 || rows == 1) &&
                          fits(operand.column_stride, params.k);
  return transposes ? OperandLayout::kTransposed : OperandLayout::kUnreachable;
}

inline bool reads_in_place(const GemmParams& params, const Matrix& operand, int rows) {
  return layout_of(params, operand, rows) != OperandLayout::kUnreachable;
}

inline int column_tiles(const GemmParams& params, int columns) {
  return ceil_div(params.out_columns(), params.is_gated() ? columns / 2 : columns);
}

inline int checked_tiles(const GemmParams& params, std::int64_t tiles) {
  if (tiles > INT_MAX / 2) {
    refuse("a GEMM of ", params.m, " by ", params.n, " has ", tiles,
           " tiles; expected fewer than 2^30");
  }
  return static_cast<int>(tiles);
}

/// For tiles with so many rows of a and of b.
inline int tile_count(const GemmParams& params, int rows, int columns) {
  return checked_tiles(params, std::int64_t{params.batch} * ceil_div(params.m, rows) *
                                   column_tiles(params, columns));
}

/// How many tiles there can be with groups, whatever their ends are.
inline int most_group_tiles(const GemmParams& params, int rows, int columns) {
  const int spare = params.is_grouped() ? params.groups : 0;
  return checked_tiles(params, std::int64_t{min(params.m, ceil_div(params.m, rows) + spare)} *
                                   column_tiles(params, columns));
}

/// How many there are if each group ends halfway through one.
inline int likely_group_tiles(const GemmParams& params, int rows, int columns) {
  const std::int64_t groups = min(params.m, params.groups);
  const std::int64_t down = max(ceil_div<std::int64_t>(params.m + groups * rows / 2, rows), groups);
  return checked_tiles(params, down * column_tiles(params, columns));
}

/// Whether the columns of `out` or `c` can be moved `run` at a time.
inline bool lies_in_runs(const GemmParams& params, const Matrix& matrix, int run) {
  return lies_in_runs(matrix, params.out_columns(), run);
}

/// What a RowEpilogue (row_epilogue.cuh) is told by the host.
struct RowEpilogueOptions {
  bool integer_sums, out_in_fours, c_in_fours;
  bool plain;  ///< Whether `run_plain` may stand in for `run`.

  explicit RowEpilogueOptions(const GemmParams& params)
      : integer_sums(params.a.dtype == DType::kInt8 && !params.has_k_scales()),
        out_in_fours(lies_in_runs(params, params.out, 4)),
        c_in_fours(lies_in_runs(params, params.c, 4)),
        plain(!integer_sums && out_in_fours && size_of(params.out.dtype) == 2 &&
              params.activation == Activation::kNone && params.c.data == nullptr) {}
};

/// Tiles go across bands of 2,048 rows, so that those running together share most of their
/// operands.
class TileOrder {
 public:
  struct Place {
    int batch, row, column;  ///< In tiles.
  };

  TileOrder(const GemmParams& params, int rows, int columns)
      : TileOrder(params.batch, ceil_div(params.m, rows), column_tiles(params, columns),
                  2048 / rows) {}

  [[nodiscard]] FULMEN_HOST_DEVICE int count() const { return count_; }

  [[nodiscard]] FULMEN_HOST_DEVICE Place at(int index) const {
    const int band = index % matrix_ / band_;
    const int rest = index % matrix_ % band_;
    const Divisor height = band == last_band_ ? last_height_ : height_;
    // Every second band runs backwards, to start with the columns that L2 still has.
    const int column = band % 2 == 0 ? rest / height : across_ - 1 - rest / height;
    return {index / matrix_, band * height_ + rest % height, column};
  }

 private:
  TileOrder(int batch, int down, int across, int height)
      : count_(batch * down * across),
        across_(across),
        last_band_((down - 1) / height),
        height_(height),
        last_height_(down - last_band_ * height),
        matrix_(down * across),
        band_(min(height, down) * across) {}

  int count_, across_, last_band_;
  Divisor height_, last_height_;
  Divisor matrix_, band_;  ///< In tiles.
};

}  // namespace fulmen::kernels::cuda

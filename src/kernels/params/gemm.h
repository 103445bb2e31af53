// The contract between the operations and the GEMM kernels of every backend.
//
// The operations have checked every shape and dtype.
#pragma once

#include <cstdint>

#include "fulmen/dtype.h"
#include "kernels/portable.h"

namespace fulmen::kernels {

/// [batch, row, column], with strides in elements, 0 where it is broadcast. Absent when `data` is
/// null.
struct Matrix {
  void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t offset(int batch, int row, int column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }
};

/// The side of a block that shares one scale.
inline constexpr int kScaleBlock = 128;

/// What multiplies an operand's stored elements: `values` if present, else `value`.
struct OperandScale {
  const float* values = nullptr;  ///< On the tensors' device.
  float value = 1.0F;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;  ///< 0 when all rows share a scale.
  std::int64_t k_stride = 0;    ///< Between blocks of kScaleBlock elements; 0 when they share one.
  bool blocked_rows = false;    ///< Whether row_stride steps over kScaleBlock rows, or over one.

  [[nodiscard]] FULMEN_HOST_DEVICE bool varies_along_k() const {
    return values != nullptr && k_stride != 0;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float at(int batch, int row, int k_block) const {
    if (values == nullptr) return value;
    return values[batch * batch_stride + (blocked_rows ? row / kScaleBlock : row) * row_stride +
                  k_block * k_stride];
  }
};

enum class Activation : std::uint8_t { kNone, kGelu, kGeluTanh, kSilu, kSwiglu };

/// out = activation(alpha a b^T + bias) + beta c. Both operands have the summed axis as their
/// columns, whichever way they lie in memory.
///
///   a            b                   out
///   fp32         fp32                any float
///   fp16, bf16   a's dtype           any float
///   e4m3         e4m3                any float
///   int8         int8                any float; or int32, with nothing but the GEMM
///   any float    e4m3 or int8        any float
///
/// "Any float" is fp32, fp16 or bf16, and holds for `bias` and `c` too. Only 8-bit operands have
/// scales. `out` has at least one element, and k may be 0.
struct GemmParams {
  int batch = 1;
  int m = 0;
  int n = 0;  ///< Rows of b. With kSwiglu, out and c have n / 2 columns.
  int k = 0;
  Matrix a;  ///< [batch, m, k]
  Matrix b;  ///< [batch, n, k]
  OperandScale a_scale, b_scale;
  float alpha = 1.0F;
  Matrix bias;  ///< [n], along its columns.
  /// kSwiglu gives silu(column j) * (column n / 2 + j).
  Activation activation = Activation::kNone;
  float beta = 0.0F;
  Matrix c;  ///< Absent when beta is 0. It may be the same memory as `out`, with the same strides.
  Matrix out;
  bool allow_tf32 = false;
  /// A row's bits depend on nothing but that row, the other operands, n and k.
  bool batch_invariant = false;

  [[nodiscard]] FULMEN_HOST_DEVICE int out_columns() const {
    return activation == Activation::kSwiglu ? n / 2 : n;
  }
};

/// Rounds each row of `source` to e4m3 or int8 so that its largest magnitude becomes the largest
/// value, 448 or 127. A row of zeros gets the scale 1. `source` has at least one row.
struct QuantizeParams {
  int rows = 0;
  int columns = 0;
  Matrix source;  ///< Any float.
  Matrix target;
  float* scales = nullptr;  ///< [rows], contiguous.
};

}  // namespace fulmen::kernels

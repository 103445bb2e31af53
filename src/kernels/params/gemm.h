// The contract between the operations and the GEMM kernels of every backend: dense, with a
// quantised weight, or grouped.
//
// The operations have checked every shape and dtype.
#pragma once

#include <cstdint>

#include "fulmen/dtype.h"
#include "kernels/params/attention.h"
#include "kernels/portable.h"
#include "kernels/sequence.h"
#include "kernels/weight_format.h"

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

/// The side of a block that shares one fp32 scale.
inline constexpr int kScaleBlock = 128;

/// What multiplies an operand's stored elements: `values` if present, else `value`.
struct OperandScale {
  const float* values = nullptr;  ///< On the tensors' device.
  float value = 1.0F;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;  ///< 0 when all rows share a scale.
  std::int64_t k_stride = 0;    ///< Between blocks of kScaleBlock along K; 0 when they share one.
  bool blocked_rows = false;    ///< Whether row_stride steps over kScaleBlock rows, or over one.

  [[nodiscard]] FULMEN_HOST_DEVICE bool is_set() const { return values != nullptr || value != 1; }
  [[nodiscard]] FULMEN_HOST_DEVICE bool varies_along_k() const {
    return values != nullptr && k_stride != 0;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float at(int batch, int row, int k_block) const {
    if (values == nullptr) return value;
    return values[batch * batch_stride + (blocked_rows ? row / kScaleBlock : row) * row_stride +
                  k_block * k_stride];
  }
};

/// The last two are gated: column j of the result is silu or gelu_tanh of column j, the gate, times
/// column n / 2 + j, the up projection.
enum class Activation : std::uint8_t { kNone, kGelu, kGeluTanh, kSilu, kSwiglu, kGeglu };

FULMEN_HOST_DEVICE constexpr bool is_gated(Activation activation) {
  return activation >= Activation::kSwiglu;
}

/// SwiGLU as g sigmoid(slope g) (u + offset), where g is at most `limit` and u lies within it. That
/// is plain SwiGLU of gate_of(g) and up_of(u).
struct Gate {
  float slope = 1;
  float limit = 0;  ///< 0 is none.
  float offset = 0;
  float inverse_slope = 1 / slope;

  [[nodiscard]] FULMEN_HOST_DEVICE bool is_plain() const {
    return slope == 1 && limit == 0 && offset == 0;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float gate_of(float g) const {
    return slope * (limit > 0 ? min(g, limit) : g);
  }
  [[nodiscard]] FULMEN_HOST_DEVICE float up_of(float u) const {
    return ((limit > 0 ? clamped(u, -limit, limit) : u) + offset) * inverse_slope;
  }
};

/// out = activation(alpha a b^T + bias) + beta c. Both operands have K as their columns, whichever
/// way they lie in memory.
///
///   a            b                     out
///   fp32         fp32                  any float
///   fp16, bf16   a's dtype             any float
///   e4m3         e4m3                  any float
///   int8         int8                  any float; or int32, with no epilogue
///   any float    e4m3, int8 or packed  any float
///
/// "Any float" is fp32, fp16 or bf16, and holds for `bias` and `c` too. Only quantised operands
/// have scales. `out` has at least one element, and k may be 0.
struct GemmParams {
  int batch = 1;
  int m = 0;
  int n = 0;  ///< Rows of b. When gated, out and c have n / 2 columns.
  int k = 0;
  Matrix a;  ///< [batch, m, k]
  Matrix b;  ///< [batch, n, k / format.packing]
  OperandScale a_scale, b_scale;
  float alpha = 1.0F;
  Matrix bias;  ///< [n], along its columns.
  Activation activation = Activation::kNone;
  float beta = 0.0F;
  Matrix c;  ///< Absent when beta is 0. It may be the same memory as `out`, with the same strides.
  Matrix out;
  bool allow_tf32 = false;
  /// A row's bits depend on nothing but that row, the other operands, n and k.
  bool batch_invariant = false;

  /// Of b. If it has blocks, K has stride 1 and the batch is 1.
  FormatTraits format;
  Matrix block_scales;  ///< [n, k / format.group]

  // Groups along M. `a` is a float and the batch is 1; the batch axis of b, its scales and the bias
  // counts the groups.
  int groups = 1;
  IndexList ends;     ///< Where each group's rows end. Rows past the last get zeros.
  IndexList sources;  ///< If present, row i of the GEMM is this row of `a`.
  /// If not 0, the rows are so many tokens' choices: `ends` are in order and cover them all, a
  /// group has a token at most once, and `sources` lie below this.
  int tokens = 0;
  /// Whether `ends` were written before the kernel before this one began its work.
  bool knows_ends = false;
  Gate gate;

  /// Groups along K: matrix i of the batch sums from the end before it to its own. Both operands
  /// are floats with no batch stride, and there is no epilogue.
  IndexList k_ends;

  [[nodiscard]] FULMEN_HOST_DEVICE bool is_gated() const { return kernels::is_gated(activation); }
  [[nodiscard]] FULMEN_HOST_DEVICE int out_columns() const { return is_gated() ? n / 2 : n; }
  [[nodiscard]] FULMEN_HOST_DEVICE bool is_packed() const { return format.packing > 1; }
  [[nodiscard]] FULMEN_HOST_DEVICE bool has_blocks() const { return format.group > 0; }
  [[nodiscard]] FULMEN_HOST_DEVICE bool has_integer_groups() const {
    return format.element == WeightElement::kInteger;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE bool is_grouped() const { return ends.data != nullptr; }
  [[nodiscard]] FULMEN_HOST_DEVICE bool is_k_grouped() const { return k_ends.data != nullptr; }
  /// As in a decode step, where reading the weights is all that counts.
  [[nodiscard]] bool has_small_groups() const {
    return is_grouped() && m <= std::int64_t{8} * groups;
  }
  /// Then a kernel applies both operands' scales to each block of K, and not in the epilogue.
  [[nodiscard]] FULMEN_HOST_DEVICE bool has_k_scales() const {
    return a_scale.varies_along_k() || b_scale.varies_along_k();
  }

  [[nodiscard]] FULMEN_HOST_DEVICE int source_of(int row) const {
    return sources.data != nullptr ? sources[row] : row;
  }
  /// Within the rows, whatever `ends` holds. One more group has the rows that are left.
  [[nodiscard]] FULMEN_HOST_DEVICE int end_of(int group) const {
    return is_grouped() && group < groups ? clamped(ends[group], 0, m) : m;
  }
  /// What this matrix of the batch sums over: within K, whatever `k_ends` holds.
  [[nodiscard]] FULMEN_HOST_DEVICE Range k_range(int index) const {
    if (!is_k_grouped()) return {0, k};
    const int begin = index == 0 ? 0 : clamped(k_ends[index - 1], 0, k);
    return {begin, clamped(k_ends[index], begin, k)};
  }
};

/// Rounds each row of `source` to a format, with a scale that takes its largest magnitude to the
/// format's largest. A row of zeros gets the scale 1. `source` has at least one row, of whole
/// groups.
struct QuantizeParams {
  int rows = 0;
  int columns = 0;
  Matrix source;  ///< Any float.
  Matrix target;
  float* scales = nullptr;  ///< [rows], contiguous.
  FormatTraits format = {};
  Matrix block_scales = {};
  /// Only for 8 bits without groups. If present, row i is made from this row of `source`.
  IndexList sources = {};

  [[nodiscard]] FULMEN_HOST_DEVICE int source_of(int row) const {
    return sources.data != nullptr ? sources[row] : row;
  }
};

}  // namespace fulmen::kernels

// The contract of the GEMMs that kernels/params/gemm.h doesn't cover: those with a 4-bit weight,
// and those in which each group of rows has a weight of its own.
#pragma once

#include "kernels/params/attention.h"
#include "kernels/params/gemm.h"
#include "kernels/sequence.h"

namespace fulmen::kernels {

/// SwiGLU as g sigmoid(slope g) (u + offset), where g is at most `limit` and u lies within it.
struct Gate {
  float slope = 1;
  float limit = 0;  ///< 0 is none.
  float offset = 0;
  float inverse_slope = 1 / slope;

  [[nodiscard]] FULMEN_HOST_DEVICE bool is_plain() const {
    return slope == 1 && limit == 0 && offset == 0;
  }

  /// Leaves the pair of which plain SwiGLU gives the result.
  FULMEN_HOST_DEVICE void prepare(float& gate, float& up) const {
    gate = slope * (limit > 0 ? min(gate, limit) : gate);
    up = ((limit > 0 ? clamped(up, -limit, limit) : up) + offset) * inverse_slope;
  }
};

/// `a` is a float, with no scale and no batch. The batch axis of b, its scales and the bias counts
/// the groups.
struct WeightGemmParams : GemmParams {
  /// Present if b is in 4 bits (kernels/fp4.h). b's strides then count bytes, and K has stride 1.
  Matrix block_scales = {};
  int groups = 1;
  /// Where each group's rows end. Rows past the last get zeros. Absent for one group of all rows.
  IndexList ends = {};
  /// If present, row i of the GEMM is this row of `a`.
  IndexList sources = {};
  Gate gate = {};
  /// With groups on a GPU, a word of workspace from which blocks take their tiles.
  int* counter = nullptr;

  [[nodiscard]] FULMEN_HOST_DEVICE bool has_4_bits() const { return block_scales.data != nullptr; }
  /// As in a decode step, where reading the weights is all that counts.
  [[nodiscard]] bool has_small_groups() const {
    return ends.data != nullptr && m <= std::int64_t{8} * groups;
  }
  [[nodiscard]] FULMEN_HOST_DEVICE int source_of(int row) const {
    return sources.data != nullptr ? sources[row] : row;
  }
  /// Within the rows, whatever `ends` holds. One more group has the rows that are left.
  [[nodiscard]] FULMEN_HOST_DEVICE int end_of(int group) const {
    return ends.data != nullptr && group < groups ? clamped(ends[group], 0, m) : m;
  }
};

/// Rounds `source` to 4 bits. It has at least one row, of whole blocks.
struct QuantizeFp4Params : QuantizeParams {
  Matrix block_scales;
};

}  // namespace fulmen::kernels

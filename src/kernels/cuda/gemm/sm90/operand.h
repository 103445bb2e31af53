// Describes a GEMM's operands to TMA.
#pragma once

#include "kernels/cuda/device/sm90/tensor_map.h"
#include "kernels/cuda/gemm/tiles.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::sm90 {

using cuda::layout_of;
using cuda::OperandLayout;

struct OperandMap {
  CUtensorMap map;
  bool transposed;
  bool batched;

  /// One instruction brings `box_rows` rows of a K tile; a transposed operand takes only whole
  /// panels.
  ///
  /// With groups along K the operand is transposed, and index i of the batch is its K from i on.
  /// TMA gives zeros at a negative k, so K tiles that end with a group read nothing from outside
  /// it.
  OperandMap(const GemmParams& params, const Matrix& operand, int rows, int box_rows,
             int box_bytes = cuda::kKTileBytes);
};

/// For stores of 16 rows by 64 columns.
CUtensorMap result_map(const GemmParams& params);

}  // namespace fulmen::kernels::sm90

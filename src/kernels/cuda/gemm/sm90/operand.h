// Describes a product's factors to TMA.
#pragma once

#include "kernels/cuda/device/sm90/tensor_map.h"
#include "kernels/cuda/gemm/tiles.h"
#include "kernels/params/gemm.h"

namespace fulmen::kernels::sm90 {

using cuda::layout_of;
using cuda::OperandLayout;

struct OperandMap {
  CUtensorMap map;
  bool turned;
  bool batched;

  /// One instruction brings `box_rows` rows of a slab; a turned factor takes only whole slabs.
  OperandMap(const GemmParams& params, const Matrix& factor, int rows, int box_rows);
};

}  // namespace fulmen::kernels::sm90

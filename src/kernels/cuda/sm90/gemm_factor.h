// Describes a product's factors to TMA.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/gemm.h"

namespace fulmen::kernels::sm90 {

enum class FactorLayout : std::uint8_t {
  kUnreachable,
  kPlain,   ///< Its terms are contiguous.
  kTurned,  ///< Its rows are.
};

FactorLayout layout_of(const GemmParams& params, const Matrix& factor, int rows);

struct FactorMap {
  CUtensorMap map;
  bool turned;
  bool batched;

  /// One instruction brings `box_rows` rows of a slab; a turned factor takes only whole slabs.
  FactorMap(const GemmParams& params, const Matrix& factor, int rows, int box_rows);
};

}  // namespace fulmen::kernels::sm90

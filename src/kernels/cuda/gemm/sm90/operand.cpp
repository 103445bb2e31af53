#include "kernels/cuda/gemm/sm90/operand.h"

#include <array>

#include "kernels/cuda/gemm/sm90/config.h"

namespace fulmen::kernels::sm90 {

OperandMap::OperandMap(const GemmParams& params, const Matrix& factor, int rows, int box_rows)
    : turned(layout_of(params, factor, rows) == OperandLayout::kTransposed),
      batched(factor.batch_stride != 0) {
  const int size = size_of(factor.dtype);
  const int batch = batched ? params.batch : 1;
  const std::array<std::int64_t, 3> extents{turned ? rows : params.k, turned ? params.k : rows,
                                            batch};
  const std::array strides{turned ? stride_bytes(factor.column_stride, params.k, size)
                                  : stride_bytes(factor.row_stride, rows, size),
                           stride_bytes(factor.batch_stride, batch, size)};
  map = encode_map(factor.data, size, extents, strides, {box_rows, kKTileBytes / size});
}

}  // namespace fulmen::kernels::sm90

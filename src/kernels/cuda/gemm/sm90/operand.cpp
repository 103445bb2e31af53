#include "kernels/cuda/gemm/sm90/operand.h"

#include <array>

#include "kernels/cuda/gemm/sm90/config.h"

namespace fulmen::kernels::sm90 {

OperandMap::OperandMap(const GemmParams& params, const Matrix& operand, int rows, int box_rows,
                       int box_bytes)
    : transposed(layout_of(params, operand, rows) == OperandLayout::kTransposed),
      batched(operand.batch_stride != 0 || params.is_k_grouped()) {
  const int size = size_of(operand.dtype);
  const int batch = params.is_k_grouped() ? params.k : batched ? params.batch : 1;
  const std::int64_t batch_stride =
      params.is_k_grouped() ? operand.column_stride : operand.batch_stride;
  const std::array<std::int64_t, 3> extents{transposed ? rows : params.k,
                                            transposed ? params.k : rows, batch};
  const std::array strides{transposed ? stride_bytes(operand.column_stride, params.k, size)
                                      : stride_bytes(operand.row_stride, rows, size),
                           stride_bytes(batch_stride, batch, size)};
  map = encode_map(operand.data, size, extents, strides, {box_rows, box_bytes / size});
}

CUtensorMap result_map(const GemmParams& params) {
  return make_tensor_map(result_tensor(params.out), result_shape(params), false, {16, kPanelRows});
}

}  // namespace fulmen::kernels::sm90

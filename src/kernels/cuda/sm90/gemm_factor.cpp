#include "kernels/cuda/sm90/gemm_factor.h"

#include <array>

#include "kernels/cuda/sm90/gemm_config.h"

namespace fulmen::kernels::sm90 {

FactorLayout layout_of(const GemmParams& params, const Matrix& factor, int rows) {
  const int size = size_of(factor.dtype);
  const auto fits = [&](std::int64_t stride, int count) {
    return stride_fits(stride_bytes(stride, count, size));
  };
  if (reinterpret_cast<std::uintptr_t>(factor.data) % kMapAlignment != 0 ||
      !fits(factor.batch_stride, params.batch)) {
    return FactorLayout::kUnreachable;
  }
  if ((factor.column_stride == 1 || params.k == 1) && fits(factor.row_stride, rows)) {
    return FactorLayout::kPlain;
  }
  // Only 16-bit products can turn a factor. A box must start on 16 bytes, as SwiGLU's may not.
  const bool starts_fit =
      params.activation != Activation::kSwiglu || rows != params.n || fits(rows / 2, 2);
  const bool turns = size_of(params.b.dtype) == 2 && starts_fit &&
                     (factor.row_stride == 1 || rows == 1) && fits(factor.column_stride, params.k);
  return turns ? FactorLayout::kTurned : FactorLayout::kUnreachable;
}

FactorMap::FactorMap(const GemmParams& params, const Matrix& factor, int rows, int box_rows)
    : turned(layout_of(params, factor, rows) == FactorLayout::kTurned),
      batched(factor.batch_stride != 0) {
  const int size = size_of(factor.dtype);
  const int batch = batched ? params.batch : 1;
  const std::array<std::int64_t, 3> extents{turned ? rows : params.k, turned ? params.k : rows,
                                            batch};
  const std::array strides{turned ? stride_bytes(factor.column_stride, params.k, size)
                                  : stride_bytes(factor.row_stride, rows, size),
                           stride_bytes(factor.batch_stride, batch, size)};
  map = encode_map(factor.data, size, extents, strides, {box_rows, kSlabBytes / size}, !turned);
}

}  // namespace fulmen::kernels::sm90

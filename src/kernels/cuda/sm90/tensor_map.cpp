#include "kernels/cuda/sm90/tensor_map.h"

#include <array>
#include <cstdint>

#include "kernels/cuda/driver.h"
#include "kernels/cuda/sm90/sm90.h"

namespace fulmen::kernels::sm90 {
namespace {

constexpr int kElementBytes = 2;
constexpr int kAlignment = 16;
constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;

CUtensorMapSwizzle swizzle_for(int columns) {
  if (columns == 64) return CU_TENSOR_MAP_SWIZZLE_128B;
  return columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

/// The stride of an axis of size 1 can be anything in a view, and is never used.
std::int64_t stride_bytes(std::int64_t stride, int size) {
  return size > 1 ? stride * kElementBytes : kAlignment;
}

}  // namespace

bool addressable(const HeadTensor& tensor, const HeadShape& shape) {
  const auto fits = [](std::int64_t stride, int size) {
    const std::int64_t bytes = stride_bytes(stride, size);
    return bytes >= 0 && bytes < kStrideLimit && bytes % kAlignment == 0;
  };
  return size_of(tensor.dtype) == kElementBytes &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment == 0 &&
         (tensor.dim_stride == 1 || shape.head_dim == 1) &&
         fits(tensor.batch_stride, shape.batch) && fits(tensor.row_stride, shape.rows) &&
         fits(tensor.head_stride, shape.heads);
}

CUtensorMap make_tensor_map(const HeadTensor& tensor, const HeadShape& shape, bool packed,
                            Box box) {
  const auto size = [](std::int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::int64_t row_bytes = stride_bytes(tensor.row_stride, shape.rows);
  const std::array extents{size(shape.head_dim), size(shape.rows), size(shape.heads),
                           size(packed ? shape.rows + 1 : shape.batch)};
  const std::array strides{
      size(row_bytes), size(stride_bytes(tensor.head_stride, shape.heads)),
      size(packed ? row_bytes : stride_bytes(tensor.batch_stride, shape.batch))};
  const std::array<cuuint32_t, 4> sides{static_cast<cuuint32_t>(box.columns),
                                        static_cast<cuuint32_t>(box.rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  char* start = static_cast<char*>(tensor.data) - (packed ? shape.rows * row_bytes : 0);

  static const auto encode =
      cuda::driver_function<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  CUtensorMap map;
  cuda::check_driver(
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, start, extents.data(), strides.data(),
             sides.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(box.columns),
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing a tensor to TMA");
  return map;
}

}  // namespace fulmen::kernels::sm90

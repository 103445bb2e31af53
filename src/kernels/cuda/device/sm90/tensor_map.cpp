#include "kernels/cuda/device/sm90/tensor_map.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/cuda/driver.h"

namespace fulmen::kernels::sm90 {
namespace {

CUtensorMapSwizzle swizzle_for(int row_bytes) {
  if (row_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

CUtensorMapDataType type_for(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
}

}  // namespace

CUtensorMap encode_map(const void* data, int element_bytes, std::span<const std::int64_t> extents,
                       std::span<const std::int64_t> byte_strides, Box box) {
  std::array<cuuint64_t, 5> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::ranges::copy(extents, sizes.begin());
  std::ranges::copy(byte_strides, strides.begin());
  const std::array<cuuint32_t, 5> sides{static_cast<cuuint32_t>(box.columns),
                                        static_cast<cuuint32_t>(box.rows),
                                        static_cast<cuuint32_t>(box.depth), 1, 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};

  static const auto encode =
      cuda::driver_function<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  CUtensorMap map;
  cuda::check_driver(encode(&map, type_for(element_bytes), extents.size(), const_cast<void*>(data),
                            sizes.data(), strides.data(), sides.data(), steps.data(),
                            CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(box.columns * element_bytes),
                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                     "describing a tensor to TMA");
  return map;
}

CUtensorMap make_tensor_map(const HeadTensor& tensor, const HeadShape& shape, bool packed,
                            Box box) {
  const int bytes = size_of(tensor.dtype);
  const std::int64_t row_bytes = stride_bytes(tensor.row_stride, shape.rows, bytes);
  const std::array<std::int64_t, 5> extents{shape.head_dim, packed ? kMapRows : shape.rows,
                                            shape.heads, packed ? shape.rows + 1 : shape.batch,
                                            kMapRows + 1};
  const std::array strides{
      row_bytes, stride_bytes(tensor.head_stride, shape.heads, bytes),
      packed ? row_bytes : stride_bytes(tensor.batch_stride, shape.batch, bytes),
      kStrideLimit - (packed ? row_bytes : 0)};
  return encode_map(tensor.data, bytes, extents, strides, box);
}

}  // namespace fulmen::kernels::sm90

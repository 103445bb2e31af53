#include "ops/attention/staging.h"

#include <gtest/gtest.h>

#include <tuple>

namespace fulmen::ops {
namespace {

auto strides_of(const kernels::HeadTensor& tensor) {
  return std::tuple(tensor.batch_stride, tensor.row_stride, tensor.head_stride, tensor.dim_stride);
}

TEST(PaddedCopy, IsDenseWithTheHeadDimPaddedToEight) {
  const kernels::HeadTensor source{nullptr, 1, -2, 6, 24, DType::kFloat32};
  const PaddedCopy plan = plan_padded_copy(source, {2, 3, 4, 9}, DType::kBFloat16);
  EXPECT_EQ(strides_of(plan.layout), std::tuple(192, 64, 16, 1));
  EXPECT_EQ(plan.layout.dtype, DType::kBFloat16);
  EXPECT_EQ(plan.bytes, 2U * 192 * 2);
}

TEST(PaddedCopy, LeavesBroadcastAxesBroadcast) {
  const kernels::HeadTensor rows_shared{nullptr, 20, 0, 5, 1, DType::kFloat16};
  const PaddedCopy plan = plan_padded_copy(rows_shared, {2, 1000, 4, 5}, DType::kFloat16);
  EXPECT_EQ(strides_of(plan.layout), std::tuple(32, 0, 8, 1));
  EXPECT_EQ(plan.shape.rows, 1);
  EXPECT_EQ(plan.bytes, 2U * 32 * 2);
}

TEST(PaddedCopy, TheGradientOfASumTakesOneVector) {
  const kernels::HeadTensor scalar{nullptr, 0, 0, 0, 0, DType::kFloat16};
  const PaddedCopy plan = plan_padded_copy(scalar, {8, 4096, 16, 128}, DType::kFloat16);
  EXPECT_EQ(strides_of(plan.layout), std::tuple(0, 0, 0, 1));
  EXPECT_EQ(plan.bytes, 128U * 2);
}

TEST(PaddedCopy, SizesAre64Bit) {
  const kernels::HeadTensor packed{nullptr, 0, 255 * 64, 255, 1, DType::kFloat16};
  const PaddedCopy plan = plan_padded_copy(packed, {1, 1 << 20, 64, 255}, DType::kFloat16);
  EXPECT_EQ(plan.layout.batch_stride, 0);
  EXPECT_EQ(plan.bytes, std::size_t{1} << 35);
}

TEST(PaddedCopy, NoRowsTakeNoMemory) {
  const kernels::HeadTensor empty{nullptr, 0, 0, 0, 0, DType::kFloat16};
  EXPECT_EQ(plan_padded_copy(empty, {2, 0, 4, 5}, DType::kFloat16).bytes, 0U);
}

TEST(PaddedCopy, PadsFp8ToSixteenBytes) {
  const kernels::HeadTensor source{nullptr, 0, 20, 20, 1, DType::kFloat8E4M3};
  EXPECT_EQ(plan_padded_copy(source, {1, 3, 1, 20}, DType::kFloat8E4M3).layout.row_stride, 32);
  EXPECT_EQ(plan_padded_copy(source, {1, 3, 1, 20}, DType::kBFloat16).layout.row_stride, 24);
}

}  // namespace
}  // namespace fulmen::ops

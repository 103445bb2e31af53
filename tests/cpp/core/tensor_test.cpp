#include "fulmen/tensor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "fulmen/error.h"

namespace fulmen {
namespace {

using testing::ElementsAre;

TEST(TensorView, ContiguousIsRowMajor) {
  const auto view = TensorView::contiguous(nullptr, DType::kFloat16, {2, 3, 5}, Device::cuda(1));
  EXPECT_EQ(view.rank, 3);
  EXPECT_EQ(view.device, Device::cuda(1));
  EXPECT_THAT(view.shape, ElementsAre(2, 3, 5, 0, 0, 0));
  EXPECT_THAT(view.strides, ElementsAre(15, 5, 1, 0, 0, 0));
}

TEST(TensorView, AnEmptyAxisLeavesNoZeroStride) {
  const auto view = TensorView::contiguous(nullptr, DType::kFloat32, {2, 0, 5});
  EXPECT_THAT(view.strides, ElementsAre(5, 5, 1, 0, 0, 0));
}

TEST(TensorView, ContiguousRefusesImpossibleShapes) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 40;
  EXPECT_THROW(TensorView::contiguous(nullptr, DType::kInt32, {1, 1, 1, 1, 1, 1, 1}), Error);
  EXPECT_THROW(TensorView::contiguous(nullptr, DType::kInt32, {2, -1}), Error);
  EXPECT_THROW(TensorView::contiguous(nullptr, DType::kInt32, {kHuge, kHuge}), Error);
}

}  // namespace
}  // namespace fulmen

// The CPU's kernels run the same tasks as a GPU's, so the engine's tests check those. This is what
// only a GPU uses.
#include "kernels/params/lora.h"

#include <gtest/gtest.h>

namespace fulmen::kernels {
namespace {

TEST(Lora, EachLaneGetsEightNeighbouringColumnsInOrder) {
  for (int column = 0; column < 32; ++column) {
    const int quad_lane = column / 8;
    const int element = column % 8;
    EXPECT_EQ(lora_warp_column(element / 2, 2 * quad_lane + element % 2), column);
  }
}

TEST(Lora, EveryRowThatTensorCoresReadStartsAtAMultipleOfFourElements) {
  LoraParams params;
  params.shape = {.inputs = 20, .max_rank = 12, .segments = 3, .ends = {7, 10, 15}};
  params.weights.row_stride = params.shape.elements();
  for (int segment = 0; segment < 3; ++segment) {
    const Range columns = params.shape.columns(segment);
    EXPECT_EQ(params.a_row(1, segment, 3) % kLoraRankUnit, 0);
    EXPECT_EQ(params.b_row(1, segment, 8, columns.begin + 1) % kLoraRankUnit, 0);
    EXPECT_LE(params.b_row(0, segment, 12, columns.end), params.shape.elements());
  }
}

}  // namespace
}  // namespace fulmen::kernels

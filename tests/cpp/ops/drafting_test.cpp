#include "ops/layers/drafting.h"

#include <algorithm>
#include <array>

#include "cpp/ops/host_tensor.h"
#include "kernels/params/drafting.h"

namespace fulmen::ops_test {
namespace {

using testing::ElementsAre;

TEST(Drafting, TheBestLogitOfEachClassBecomesExact) {
  constexpr int kClasses = kernels::RescoreParams::kClasses;
  const Floats state({1, 8}, 1);
  const Floats weight({2 * kClasses + 1, 8}, 2);
  Floats logits({1, 2 * kClasses + 1}, 3);
  std::vector<float> expected = logits.values;
  for (int first = 0; first < kClasses; ++first) {
    const int best = first == 0 ? 2 * kClasses : first + first % 2 * kClasses;
    logits.values[best] = 99;
    expected[best] = 0;
    for (int k = 0; k < 8; ++k) expected[best] += state.values[k] * weight.values[8 * best + k];
  }
  ops::rescore_logits(state.view, weight.view, logits.view, {});
  EXPECT_THAT(logits.values, near(expected));
}

TEST(Drafting, TokensWithoutAColumnGetMinusInfinity) {
  const Floats logits({3, 2}, 1);
  std::vector<std::int32_t> columns{2, -1, 0, 3};
  const Floats out({2, 4});
  ops::spread_logits(swap_axes(logits.view), view_of(columns), out.view, {});
  const std::vector<float>& in = logits.values;
  EXPECT_THAT(out.values,
              ElementsAre(in[4], -INFINITY, in[0], -INFINITY, in[5], -INFINITY, in[1], -INFINITY));
}

TEST(Drafting, AConvolutionStaysInItsBlock) {
  Floats x({4, 1});
  Floats weights({2, 1});
  Floats changes({4, 2});
  const Floats out({4, 1});
  std::ranges::copy(std::array{1.0F, NAN, 2.0F, 3.0F}, x.values.begin());
  std::ranges::copy(std::array{1.0F, 10.0F}, weights.values.begin());
  std::iota(changes.values.begin(), changes.values.end(), 0.0F);
  ops::block_conv(x.view, weights.view, changes.view, 2, out.view, {});
  EXPECT_THAT(out.values, ElementsAre(1, testing::IsNan(), 5 * 2, 7 * 3 + 17 * 2));
}

TEST(Drafting, APathTakesAnyNumbersForTokens) {
  std::vector<std::int32_t> anchors{-7};
  std::vector<std::int32_t> tokens{99, 1, -5, 1};
  Floats scores({2, 2});
  Floats context({2, 1});
  Floats codebook({3, 1});
  const Floats out({2, 3});
  std::ranges::fill(scores.values, 0.5F);
  std::ranges::fill(context.values, 2.0F);
  std::iota(codebook.values.begin(), codebook.values.end(), 1.0F);
  ops::score_path({view_of(anchors), split_first(view_of(tokens), 2), scores.view, context.view},
                  codebook.view, codebook.view, out.view, {});
  EXPECT_THAT(out.values, ElementsAre(-INFINITY, 4.5F, 6.5F, 6.5F, 12.5F, -INFINITY));
}

}  // namespace
}  // namespace fulmen::ops_test

#include "ops/layers/layers.h"

#include "cpp/ops/host_tensor.h"
#include "ops/layers/copy.h"
#include "runtime/memory.h"

namespace fulmen::ops_test {
namespace {

using testing::Each;
using testing::ElementsAre;

/// Whole vectors and a part of one, on every instruction set.
constexpr int kWidth = 37;

std::vector<float> expected_norm(const std::vector<float>& x, const Floats& weight,
                                 const Floats* bias, double epsilon) {
  std::vector<float> out;
  for (auto row = x.begin(); row != x.end(); row += kWidth) {
    const double mean = bias != nullptr ? std::accumulate(row, row + kWidth, 0.0) / kWidth : 0;
    double square = 0;
    for (int i = 0; i < kWidth; ++i) square += std::pow(row[i] - mean, 2) / kWidth;
    for (int i = 0; i < kWidth; ++i) {
      out.push_back(
          static_cast<float>((row[i] - mean) / std::sqrt(square + epsilon) * weight.values[i] +
                             (bias != nullptr ? bias->values[i] : 0)));
    }
  }
  return out;
}

TEST(AddAndNorm, LayerNormAddsToTheStreamFirst) {
  Floats x({600, kWidth}, 1);
  for (float& value : x.values) value += 50;  // A mean that dwarfs the spread.
  const Floats addend({600, kWidth}, 2);
  const Floats weight({kWidth}, 3);
  const Floats bias({kWidth}, 4);
  Floats out({600, kWidth});
  std::vector<float> sum = x.values;
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += addend.values[i];

  ops::add_and_norm(x.view, addend.view, {weight.view, bias.view, 0.25F, true}, out.view, {});
  EXPECT_EQ(x.values, sum);
  EXPECT_THAT(out.values, near(expected_norm(sum, weight, &bias, 0.25)));
}

TEST(AddAndNorm, RmsNormWorksInPlaceOnSomeHeads) {
  Floats x({2, 3, kWidth}, 1);
  const Floats weight({kWidth}, 3);
  std::vector<float> expected = expected_norm(x.values, weight, nullptr, 0.5);
  for (const int kept : {0, 3 * kWidth}) std::copy_n(&x.values[kept], kWidth, &expected[kept]);
  const TensorView heads = slice(x.view, 1, 1, 2);
  ops::add_and_norm(heads, std::nullopt, {weight.view, std::nullopt, 0.5F, false}, heads, {});
  EXPECT_THAT(x.values, near(expected));
}

TEST(AddAndNorm, AWeightOfAnotherWidthIsRefused) {
  const Floats x({2, 4}, 1);
  const Floats weight({5}, 1);
  EXPECT_THAT(
      [&] {
        ops::add_and_norm(x.view, {}, {weight.view, std::nullopt, 1, false}, x.view, {});
      },
      fails_with(Error::Kind::kValue, "add_and_norm: weight has shape [5]; expected [4]"));
}

TEST(Embedding, AddsTheRowsOfTwoTablesAndChecksTheIds) {
  Floats words({3, 2});
  Floats places({2, 2});
  std::iota(words.values.begin(), words.values.end(), 0.0F);
  std::iota(places.values.begin(), places.values.end(), 10.0F);
  std::vector<std::int32_t> tokens{2, 0};
  std::vector<std::int32_t> positions{0, 1};
  Floats out({2, 2});
  const auto run = [&] {
    ops::embedding({words.view, view_of(tokens)}, {{places.view, view_of(positions)}}, out.view,
                   {});
  };
  run();
  EXPECT_THAT(out.values, ElementsAre(14, 16, 12, 14));
  positions[1] = 2;
  EXPECT_THAT(run, fails_with(Error::Kind::kValue, "positions[1] is 2; expected 0 to 1"));
}

TEST(Copy, ConvertsAndFollowsStrides) {
  Floats from({2, 2});
  from.values = {1, 2, 3, 1 + 0x1p-8F};
  from.view.data = from.values.data();
  const runtime::Tensor half(DType::kBFloat16, {2, 2}, Device::cpu());
  const runtime::Tensor turned(DType::kBFloat16, {2, 2}, Device::cpu());
  Floats to({2, 2});
  ops::copy(turned.view(), to.view, {});
  EXPECT_THAT(to.values, Each(0));
  ops::copy(from.view, half.view(), {});
  ops::copy(swap_axes(half.view()), turned.view(), {});
  ops::copy(turned.view(), to.view, {});
  EXPECT_THAT(to.values, ElementsAre(1, 3, 2, 1));
}

using runtime::Tensor;

TEST(Tensor, MoreThanTheAddressSpaceIsAnError) {
  EXPECT_THAT(
      [] {
        runtime::Tensor(DType::kFloat32, {1 << 28, 1 << 28}, Device::cpu());
      },
      fails_with(Error::Kind::kDevice, "cpu has no memory for"));
  EXPECT_GT(runtime::free_memory(Device::cpu()), 0);
}

}  // namespace
}  // namespace fulmen::ops_test

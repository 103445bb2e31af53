#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "cpp/ops/host_tensor.h"
#include "fulmen/attention.h"

namespace fulmen::ops_test {
namespace {

using testing::Each;

struct Result {
  Floats out, lse;

  Result() : out({2, 3, 4, 5}), lse({2, 4, 3}) {}
  explicit Result(unsigned seed) : out({2, 3, 4, 5}, seed), lse({2, 4, 3}, seed + 100) {}
  Result(Shape heads, Shape rows, unsigned seed) : out(heads, seed), lse(rows, seed + 100) {}

  [[nodiscard]] AttentionResult views() const { return {out.view, lse.view}; }
};

TEST(Merge, TwoHalvesOfTheKeysGiveTheWhole) {
  const Floats q({2, 3, 4, 5}, 1);
  const Floats kv({2, 7, 2, 5}, 2);
  const auto attend = [&](int first, int count, const Result& result) {
    const TensorView part = slice(kv.view, 1, first, count);
    attention(q.view, part, part, result.out.view, result.lse.view);
  };
  const Result whole, a, b, merged;
  attend(0, 7, whole);
  attend(0, 2, a);
  attend(2, 5, b);
  merge_attention(a.views(), b.views(), merged.views());
  EXPECT_THAT(merged.out.values, near(whole.out.values));
  EXPECT_THAT(merged.lse.values, near(whole.lse.values));
}

TEST(Merge, PackedInPlaceEqualsABatchOfOne) {
  const Result a({1, 3, 4, 5}, {1, 4, 3}, 1), b({1, 3, 4, 5}, {1, 4, 3}, 2);
  const Result merged({1, 3, 4, 5}, {1, 4, 3}, 3);
  merge_attention(a.views(), b.views(), merged.views());
  const Result packed_a({3, 4, 5}, {4, 3}, 1), packed_b({3, 4, 5}, {4, 3}, 2);
  merge_attention(packed_a.views(), packed_b.views(), packed_b.views());
  EXPECT_EQ(packed_b.out.values, merged.out.values);
  EXPECT_EQ(packed_b.lse.values, merged.lse.values);
}

TEST(Merge, NothingWithNothingGivesZerosAndNoGradient) {
  Result nothing;
  std::ranges::fill(nothing.lse.values, -INFINITY);
  const Result merged, dmerged(1), da, db;
  merge_attention(nothing.views(), nothing.views(), merged.views());
  merge_attention_backward(dmerged.out.view, dmerged.lse.view, nothing.views(), nothing.views(),
                           da.views(), db.views());
  EXPECT_THAT(merged.lse.values, Each(-INFINITY));
  for (const Floats* zeros : {&merged.out, &da.out, &da.lse, &db.out, &db.lse}) {
    EXPECT_THAT(zeros->values, Each(0));
  }
}

TEST(Merge, GradientsMatchFiniteDifferences) {
  Result a(1), b(2);
  const Result dmerged(3), merged, da, db;
  merge_attention_backward(dmerged.out.view, dmerged.lse.view, a.views(), b.views(), da.views(),
                           db.views());
  const auto dot = [](const Floats& x, const Floats& y) {
    return std::inner_product(x.values.begin(), x.values.end(), y.values.begin(), 0.0);
  };
  const auto loss_with = [&](float& input, float step) {
    const float before = std::exchange(input, input + step);
    merge_attention(a.views(), b.views(), merged.views());
    input = before;
    return dot(merged.out, dmerged.out) + dot(merged.lse, dmerged.lse);
  };
  constexpr float kStep = 1.0F / 64;
  for (const auto& [input, gradient] : {std::pair(&a.out, &da.out), std::pair(&a.lse, &da.lse),
                                        std::pair(&b.out, &db.out), std::pair(&b.lse, &db.lse)}) {
    for (std::size_t i = 0; i < input->values.size(); ++i) {
      float& value = input->values[i];
      const double slope = (loss_with(value, kStep) - loss_with(value, -kStep)) / (2 * kStep);
      ASSERT_NEAR(gradient->values[i], slope, 1e-3);
    }
  }
}

TEST(Merge, EmptyResultsNeedNoMemory) {
  const Result none({0, 4, 5}, {4, 0}, 1);
  EXPECT_NO_THROW(merge_attention(none.views(), none.views(), none.views()));
  EXPECT_NO_THROW(merge_attention_backward(none.out.view, std::nullopt, none.views(), none.views(),
                                           none.views(), none.views()));
}

TEST(Merge, BadArgumentsAreNamed) {
  Result a(1), b(2), merged;
  const auto merge = [&] { merge_attention(a.views(), b.views(), merged.views()); };
  const auto value_error = [](const std::string& text) {
    return fails_with(Error::Kind::kValue, "merge_attention: " + text);
  };
  merged.lse.view.strides[1] = 0;
  EXPECT_THAT(merge, value_error("lse has stride 0 on axis 1"));
  b.lse.view.shape[2] = 2;
  EXPECT_THAT(merge, value_error("lse_b has shape [2, 4, 2]; expected [2, 4, 3]"));
  b.out.view.dtype = DType::kInt32;
  EXPECT_THAT(merge, fails_with(Error::Kind::kType, "out_b has dtype int32"));
  b.out.view.device = Device::cuda();
  EXPECT_THAT(merge, value_error("out_b is on cuda:0; expected cpu, the device of out_a"));
  a.out.view.shape[3] = 513;
  EXPECT_THAT(merge, value_error("out_a has head dim 513; expected 1 to 512"));
  a.out.view.rank = 2;
  EXPECT_THAT(merge, value_error("out_a has shape [2, 3]; expected 4 dimensions"));
}

TEST(Merge, InPlaceNeedsTheSameLayout) {
  const Result a(1), b(2);
  AttentionResult narrower = a.views();
  narrower.out.dtype = DType::kBFloat16;
  EXPECT_THAT([&] { merge_attention(a.views(), b.views(), narrower); },
              fails_with(Error::Kind::kValue, "out shares memory with out_a in another layout"));
}

}  // namespace
}  // namespace fulmen::ops_test

// What the options mean. The kernels' own tests cover their arithmetic.
#include "fulmen/attention.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "cpp/ops/host_tensor.h"

namespace fulmen::ops_test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr std::int64_t kMax = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t kMin = std::numeric_limits<std::int64_t>::min();

/// A line of 0s and 1s for each query: the keys that it sees. Key j's value is the unit vector j,
/// so the output holds the weights.
std::vector<std::string> seen(int queries, int keys, const AttentionOptions& options) {
  const Floats q({1, queries, 1, keys}, 1);
  const Floats k({1, keys, 1, keys}, 2);
  Floats v({1, keys, 1, keys});
  for (int i = 0; i < keys * keys; ++i) v.values[i] = i / keys == i % keys ? 1.0F : 0.0F;
  const Floats out({1, queries, 1, keys});
  attention(q.view, k.view, v.view, out.view, std::nullopt, options);
  std::vector<std::string> lines(queries);
  for (int i = 0; i < queries * keys; ++i) lines[i / keys] += out.values[i] == 0 ? '0' : '1';
  return lines;
}

TEST(Attention, CausalAlignsTheLastQueryWithTheLastKey) {
  AttentionOptions options;
  options.causal = true;
  EXPECT_THAT(seen(2, 4, options), ElementsAre("1110", "1111"));
  EXPECT_THAT(seen(3, 2, options), ElementsAre("00", "10", "11"));
}

TEST(Attention, CausalCutsTheWindowsRightSide) {
  AttentionOptions options;
  options.window = {1, 2};
  options.q_offset = 1;
  EXPECT_THAT(seen(2, 6, options), ElementsAre("111100", "011110"));
  options.causal = true;
  EXPECT_THAT(seen(2, 6, options), ElementsAre("110000", "011000"));
}

TEST(Attention, QueryOffsetsMayBeATensor) {
  std::vector<std::int32_t> offsets{-1};
  AttentionOptions options;
  options.causal = true;
  options.q_offset = view_of(offsets);
  EXPECT_THAT(seen(3, 3, options), ElementsAre("000", "100", "110"));
  options.causal = false;
  options.window = {kMax, kMax};
  EXPECT_THAT(seen(1, 3, options), ElementsAre("111"));
}

TEST(Attention, HugeOffsetsAndBoundsAreExact) {
  __extension__ using Wide = __int128;
  using Bound = std::optional<std::int64_t>;
  constexpr std::int64_t kLarge = std::int64_t{1} << 61;
  const std::vector<Bound> bounds{std::nullopt, 0, 1, 1LL << 32, kLarge, kMax - 2, kMax};
  const std::vector<Bound> offsets{std::nullopt, kMin, kMin + 3,   -kLarge,
                                   -(1LL << 32), 1,    kLarge + 1, kMax};
  for (const Bound& offset : offsets) {
    for (const Bound& left : bounds) {
      for (const Bound& right : bounds) {
        AttentionOptions options;
        options.window = {left, right};
        if (offset) options.q_offset = *offset;
        std::vector<std::string> expected(3);
        for (int i = 0; i < 3; ++i) {
          const Wide position = Wide{i} + offset.value_or(5 - 3);
          for (int j = 0; j < 5; ++j) {
            const bool hidden = (left && j < position - *left) || (right && j > position + *right);
            expected[i] += hidden ? '0' : '1';
          }
        }
        ASSERT_EQ(seen(3, 5, options), expected)
            << testing::PrintToString(std::tuple(offset, left, right));
      }
    }
  }
}

TEST(Attention, TheDefaultScaleIsOneOverTheRootOfTheHeadDim) {
  Floats ones({1, 1, 1, 16});
  std::ranges::fill(ones.values, 1.0F);
  const Floats out({1, 1, 1, 16});
  const Floats lse({1, 1, 1});
  attention(ones.view, ones.view, ones.view, out.view, lse.view);
  EXPECT_THAT(lse.values, near({4}));
  AttentionOptions options;
  options.scale = -0.5F;
  attention(ones.view, ones.view, ones.view, out.view, lse.view, options);
  EXPECT_THAT(lse.values, near({-8}));
}

/// Every tensor of a forward and a backward pass.
struct Pass {
  Floats q, k, v, dout, out, lse, dq, dk, dv;

  Pass(Shape queries, Shape keys, Shape rows)
      : q(queries, 1),
        k(keys, 2),
        v(keys, 3),
        dout(queries, 4),
        out(queries),
        lse(rows),
        dq(queries),
        dk(keys),
        dv(keys) {}

  void run(const AttentionOptions& options = {}) const {
    attention(q.view, k.view, v.view, out.view, lse.view, options);
    attention_backward(dout.view, std::nullopt, q.view, k.view, v.view, {out.view, lse.view},
                       {dq.view, dk.view, dv.view}, options);
  }
};

TEST(Attention, NegativeStridesWalkBackwards) {
  const Pass plain({2, 3, 4, 5}, {2, 6, 2, 5}, {2, 4, 3});
  Pass flipped({2, 3, 4, 5}, {2, 6, 2, 5}, {2, 4, 3});
  for (Floats* tensor : {&flipped.q, &flipped.k, &flipped.v, &flipped.dout, &flipped.out,
                         &flipped.lse, &flipped.dq, &flipped.dk, &flipped.dv}) {
    std::ranges::reverse(tensor->values);
    tensor->view.data = &tensor->values.back();
    for (std::int64_t& stride : tensor->view.strides) stride = -stride;
  }
  plain.run();
  flipped.run();
  for (const auto result : {&Pass::out, &Pass::lse, &Pass::dq, &Pass::dk, &Pass::dv}) {
    std::ranges::reverse((flipped.*result).values);
    EXPECT_THAT((flipped.*result).values, near((plain.*result).values));
  }
}

TEST(Attention, PackedSequencesOfOneLengthEqualABatch) {
  const Pass dense({2, 3, 1, 5}, {2, 4, 1, 5}, {2, 1, 3});
  const Pass packed({6, 1, 5}, {8, 1, 5}, {1, 6});
  AttentionOptions options;
  options.causal = true;
  dense.run(options);
  std::vector<std::int32_t> interleaved{0, 0, 3, 4, 6, 8};
  TensorView offsets = view_of(interleaved);
  options.cu_seqlens_q = slice(offsets, 0, 0, 3);
  options.cu_seqlens_k = slice(offsets, 0, 1, 3);
  options.cu_seqlens_q->strides[0] = options.cu_seqlens_k->strides[0] = 2;
  packed.run(options);
  for (const auto result : {&Pass::out, &Pass::lse, &Pass::dq, &Pass::dk, &Pass::dv}) {
    EXPECT_THAT((packed.*result).values, near((dense.*result).values));
  }
}

TEST(Attention, SpareRowsAtBothEndsAreZero) {
  const Pass pass({4, 1, 1}, {4, 1, 1}, {1, 4});
  std::vector<std::int32_t> offsets{1, 3};
  AttentionOptions options;
  options.cu_seqlens_q = options.cu_seqlens_k = view_of(offsets);
  pass.run(options);
  const auto used = testing::AllOf(testing::Ne(0), testing::Gt(-INFINITY));
  for (const Floats* result : {&pass.out, &pass.dq, &pass.dk, &pass.dv}) {
    EXPECT_THAT(result->values, ElementsAre(0, used, used, 0));
  }
  EXPECT_THAT(pass.lse.values, ElementsAre(-INFINITY, used, used, -INFINITY));
}

TEST(Attention, NoSequencesLeavesEveryRowSpare) {
  const Pass pass({4, 2, 3}, {5, 1, 3}, {2, 4});
  std::vector<std::int32_t> offsets{0};
  AttentionOptions options;
  options.cu_seqlens_q = options.cu_seqlens_k = view_of(offsets);
  pass.run(options);
  for (const Floats* result : {&pass.out, &pass.dq, &pass.dk, &pass.dv}) {
    EXPECT_THAT(result->values, Each(0));
  }
}

TEST(Attention, AnEmptyBatchNeedsNoMemory) {
  EXPECT_NO_THROW(Pass({0, 3, 2, 8}, {0, 3, 2, 8}, {0, 2, 3}).run());
  EXPECT_NO_THROW(Pass({2, 0, 2, 8}, {2, 0, 2, 8}, {2, 2, 0}).run());
}

TEST(Attention, NoKeysGivesZeros) {
  const Pass pass({2, 3, 2, 8}, {2, 0, 1, 8}, {2, 2, 3});
  pass.run();
  EXPECT_THAT(pass.out.values, Each(0));
  EXPECT_THAT(pass.lse.values, Each(-INFINITY));
  EXPECT_THAT(pass.dq.values, Each(0));
}

TEST(Attention, NoQueriesGivesZeroKeyGradients) {
  const Pass no_rows({2, 0, 2, 8}, {2, 3, 2, 8}, {2, 2, 0});
  const Pass no_heads({2, 3, 0, 8}, {2, 3, 2, 8}, {2, 0, 3});
  for (const Pass* pass : {&no_rows, &no_heads}) {
    pass->run();
    EXPECT_THAT(pass->dk.values, Each(0));
    EXPECT_THAT(pass->dv.values, Each(0));
  }
}

}  // namespace
}  // namespace fulmen::ops_test

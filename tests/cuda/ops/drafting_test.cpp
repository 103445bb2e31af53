// The drafters' small kernels on the GPU, against the CPU's.
#include "ops/layers/drafting.h"

#include "cuda/ops/on_gpu.h"

namespace fulmen::ops_test {
namespace {

using DraftingOnGpu = OnGpu;

constexpr std::array kFloatTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

TEST_F(DraftingOnGpu, LogitsAreSpread) {
  for (const int tokens : {1, 512, 513, 128256}) {
    std::vector<std::int32_t> columns(tokens);
    for (int token = 0; token < tokens; ++token) columns[token] = token * 7 % 400 - 50;
    const Twin list(view_of(columns));
    const Twin logits(Floats({3, 300}, 1).view);
    const Twin out(Floats({3, tokens}).view);
    for (const int side : {kCpu, kGpu}) ops::spread_logits(logits[side], list[side], out[side], {});
    EXPECT_EQ(floats_of(out[kGpu]), floats_of(out[kCpu])) << tokens;
  }
}

TEST_F(DraftingOnGpu, LogitsAreRescored) {
  for (const DType dtype : kFloatTypes) {
    for (const auto& [tokens, columns] : {std::pair{100, 1056}, {40001, 64}}) {
      const Twin states(Floats({3, columns}, 1).view, dtype);
      const Twin weight(Floats({tokens, columns}, 2).view, dtype);
      const Twin logits(Floats({3, tokens}, 3).view);
      for (const int side : {kCpu, kGpu})
        ops::rescore_logits(states[side], weight[side], logits[side], {});
      EXPECT_THAT(floats_of(logits[kGpu]),
                  testing::Pointwise(testing::FloatNear(1e-3F), floats_of(logits[kCpu])));
    }
  }
}

TEST_F(DraftingOnGpu, BlocksAreConvolved) {
  for (const DType dtype : kFloatTypes) {
    const Twin x(Floats({15, 1200}, 1).view, dtype);
    const Twin weights(Floats({3, 1200}, 2).view, dtype);
    const Twin changes(Floats({15, 225}, 3).view, dtype);
    const Twin out(Floats({15, 1200}).view);
    for (const int side : {kCpu, kGpu})
      ops::block_conv(x[side], weights[side], changes[side], 5, out[side], {});
    EXPECT_THAT(floats_of(out[kGpu]), near(floats_of(out[kCpu]))) << name_of(dtype);
  }
}

TEST_F(DraftingOnGpu, PathsAreScored) {
  for (const int count : {1, 16, 32}) {
    for (const DType dtype : kFloatTypes) {
      std::vector<std::int32_t> first{5, 699, 0};
      std::vector<std::int32_t> lists(static_cast<std::size_t>(21) * count);
      for (int i = 0; i < std::ssize(lists); ++i) lists[i] = i * 37 % 700;
      const Twin anchors(view_of(first));
      const Twin tokens(split_first(view_of(lists), 21));
      const Twin scores(Floats({21, count}, 1).view);
      const Twin context(Floats({21, 70}, 2).view);
      const Twin from(Floats({700, 70}, 3).view, dtype);
      const Twin to(Floats({700, 70}, 4).view, dtype);
      const Twin out(Floats({21, 700}).view);
      for (const int side : {kCpu, kGpu}) {
        ops::score_path({anchors[side], tokens[side], scores[side], context[side]}, from[side],
                        to[side], out[side], {});
      }
      EXPECT_THAT(floats_of(out[kGpu]), near(floats_of(out[kCpu]))) << count << name_of(dtype);
    }
  }
}

}  // namespace
}  // namespace fulmen::ops_test

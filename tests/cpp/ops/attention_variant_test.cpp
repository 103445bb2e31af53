// What only C++ reaches.
#include <gtest/gtest.h>

#include <functional>
#include <map>

#include "cpp/ops/host_tensor.h"
#include "fulmen/attention.h"
#include "fulmen/paged_attention.h"

namespace fulmen::ops_test {
namespace {

TEST(ScoreModParams, DropoutTakesItsSeedByValueOrFromMemory) {
  const Floats x({1, 20, 2, 8}, 1);
  const auto run = [&](const Dropout& dropout) {
    Floats out({1, 20, 2, 8});
    AttentionOptions options;
    options.dropout = dropout;
    attention(x.view, x.view, x.view, out.view, {}, options);
    return out.values;
  };
  std::vector<std::int32_t> state{1, 2, 3, 4};
  const Dropout by_value{.probability = 0.5, .seed = 0x200000001, .offset = 0x400000003};
  const Dropout in_memory{.probability = 0.5, .state = view_of(state)};
  EXPECT_EQ(run(by_value), run(in_memory));
  ++state[2];
  EXPECT_NE(run(by_value), run(in_memory));
}

TEST(ScoreModParams, AGradientNeedsItsInput) {
  Floats x({1, 3, 2, 8}, 1), lse({1, 2, 3}, 2), bias({3, 3}, 3), dbias({3, 2});
  AttentionOptions options;
  const auto backward = [&] {
    attention_backward(x.view, {}, x.view, x.view, x.view, {x.view, lse.view},
                       {x.view, x.view, x.view, dbias.view}, options);
  };
  EXPECT_THAT(backward, fails_with(Error::Kind::kValue, "dbias came without bias"));
  options.bias = bias.view;
  EXPECT_THAT(backward, fails_with(Error::Kind::kValue, "dbias has shape [3, 2]; expected [3, 3]"));
}

}  // namespace
}  // namespace fulmen::ops_test

// What only C++ reaches, and the GPU's refusals, which come before any GPU is looked for.
#include <gtest/gtest.h>

#include <functional>
#include <map>

#include "cpp/ops/host_tensor.h"
#include "fulmen/attention.h"
#include "fulmen/paged_attention.h"

namespace fulmen::ops_test {
namespace {

/// Claims to be on a GPU, and is never read.
TensorView on_gpu(Shape shape, DType dtype = DType::kBFloat16) {
  static std::int64_t memory = 0;
  return TensorView::contiguous(&memory, dtype, shape, Device::cuda());
}

auto not_yet(const std::string& start, Error::Kind kind = Error::Kind::kValue) {
  return fails_with(kind, start + " is not supported on the GPU yet");
}

TEST(AttentionVariant, TheGpuRefusesEachOption) {
  const TensorView x = on_gpu({1, 4, 2, 8});
  const TensorView lse = on_gpu({1, 2, 4}, DType::kFloat32);
  const TensorView heads = on_gpu({2}, DType::kFloat32);
  const std::map<std::string, std::function<void(AttentionOptions&)>> changes{
      {"softcap", [](auto& o) { o.softcap = 30.0F; }},
      {"bias",
       [](auto& o) {
         o.bias = on_gpu({4, 4});
       }},
      {"alibi_slopes", [&](auto& o) { o.alibi_slopes = heads; }},
      {"mask",
       [](auto& o) {
         o.mask = on_gpu({4, 4}, DType::kBool);
       }},
      {"the block mask",
       [](auto& o) {
         o.block_mask = BlockMask{on_gpu({1, 1}, DType::kInt8)};
       }},
      {"sinks", [&](auto& o) { o.sinks = heads; }},
      {"dropout", [](auto& o) { o.dropout.probability = 0.1; }},
      {"q_scale", [](auto& o) { o.q_scale = 2.0F; }},
      {"k_scale", [&](auto& o) { o.k_scale = heads; }},
      {"v_scale", [](auto& o) { o.v_scale = 0.5F; }}};
  for (const auto& [name, change] : changes) {
    AttentionOptions options;
    change(options);
    EXPECT_THAT([&] { attention(x, x, x, x, lse, options); }, not_yet("attention: " + name));
    const auto backward = [&] { attention_backward(x, {}, x, x, x, {x, lse}, {x, x, x}, options); };
    EXPECT_THAT(backward, not_yet("attention_backward: " + name));
  }
}

TEST(AttentionVariant, TheGpuRefusesWideHeadsOtherValueDimsAndFp8) {
  const TensorView x = on_gpu({1, 4, 2, 8});
  const TensorView wide = on_gpu({1, 4, 2, 264});
  const TensorView fp8 = on_gpu({1, 4, 2, 8}, DType::kFloat8E4M3);
  const AttentionResult partial{wide, on_gpu({1, 2, 4}, DType::kFloat32)};
  EXPECT_THAT([&] { attention(wide, wide, wide, wide); }, not_yet("q has head dim 264, which"));
  EXPECT_THAT([&] { attention(x, x, wide, wide); },
              not_yet("v has a head dim of its own, 264, which"));
  EXPECT_THAT([&] { attention(fp8, fp8, fp8, x); },
              not_yet("q has dtype float8_e4m3fn, which", Error::Kind::kType));
  EXPECT_THAT([&] { merge_attention(partial, partial, partial); },
              not_yet("out_a has head dim 264, which"));
}

TEST(AttentionVariant, TheGpuRefusesThemOverAPagedCache) {
  const TensorView x = on_gpu({1, 4, 2, 8});
  const TensorView wide = on_gpu({1, 4, 2, 264});
  const auto cache = [](const TensorView& k, const TensorView& v) {
    return PagedCache{k, v, on_gpu({1, 1}, DType::kInt32), on_gpu({1}, DType::kInt32)};
  };
  PagedAttentionOptions options;
  const auto attend = [&] { paged_attention(x, cache(x, x), x, {}, options); };
  options.sinks = on_gpu({2});
  EXPECT_THAT(attend, not_yet("sinks"));
  options.alibi_slopes = on_gpu({2});
  EXPECT_THAT(attend, not_yet("alibi_slopes"));
  options.softcap = 5.0F;
  EXPECT_THAT(attend, not_yet("softcap"));
  EXPECT_THAT([&] { paged_attention(wide, cache(wide, wide), wide); }, not_yet("264, which"));
  EXPECT_THAT([&] { paged_attention(x, cache(x, wide), wide); }, not_yet("own, 264, which"));
  EXPECT_THAT([&] { append_kv(wide, wide, cache(wide, wide)); }, not_yet("264, which"));
  EXPECT_THAT([&] { append_kv(x, wide, cache(x, wide)); }, not_yet("own, 264, which"));
}

TEST(AttentionVariant, DropoutTakesItsSeedByValueOrFromMemory) {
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

TEST(AttentionVariant, AGradientNeedsItsInput) {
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

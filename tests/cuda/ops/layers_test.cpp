// The engine's small kernels, copies and queue on the GPU, against the CPU's.
#include "ops/layers/layers.h"

#include "cuda/ops/on_gpu.h"
#include "ops/paged/append_kv.h"
#include "runtime/queue.h"

namespace fulmen::ops_test {
namespace {

using Layers = OnGpu;

constexpr std::array kFloatTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// Within one rounding step of the dtype.
void expect_close(const TensorView& gpu, const TensorView& cpu) {
  const float step = gpu.dtype == DType::kBFloat16  ? 0x1p-7F
                     : gpu.dtype == DType::kFloat16 ? 0x1p-10F
                                                    : 0;
  const std::vector<float> ours = floats_of(gpu);
  const std::vector<float> expected = floats_of(cpu);
  for (std::size_t i = 0; i < ours.size(); ++i) {
    ASSERT_NEAR(ours[i], expected[i], 1e-4F + step * std::abs(expected[i])) << "element " << i;
  }
}

TEST_F(Layers, NormsMatchTheCpuAtEveryWidth) {
  for (const int width : {1, 37, 128, 776, 4096, 8192, 8200, 9001}) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(testing::Message() << width << " " << name_of(dtype));
      const Twin x(Floats({5, width}, 1).view, DType::kFloat32);
      const Twin addend(Floats({5, width}, 2).view, dtype);
      const Twin weight(Floats({width}, 3).view, dtype);
      const Twin bias(Floats({width}, 4).view, dtype);
      const Twin out(Floats({5, width}).view, dtype);
      for (const bool centered : {false, true}) {
        for (const int side : {kCpu, kGpu}) {
          const auto shift = centered ? std::optional(bias[side]) : std::nullopt;
          ops::add_and_norm(x[side], addend[side], {weight[side], shift, 0.25F, centered},
                            out[side], {});
        }
        EXPECT_EQ(floats_of(x[kGpu]), floats_of(x[kCpu]));
        expect_close(out[kGpu], out[kCpu]);
      }
    }
  }
}

TEST_F(Layers, ANormRoundsToFp8AsQuantizeDoes) {
  for (const int width : {37, 48, 776, 8192, 8200}) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(testing::Message() << width << " " << name_of(dtype));
      const Twin x(Floats({5, width}, 1).view, DType::kFloat32);
      const Twin weight(Floats({width}, 3).view, dtype);
      const Twin out(Floats({5, width}).view, dtype);
      const runtime::Tensor bytes(DType::kFloat8E4M3, {2, 5, width}, Device::cuda());
      const runtime::Tensor scales(DType::kFloat32, {2, 5}, Device::cuda());
      const auto rounded = [&](int i) {
        return Weight{select(bytes.view(), i), select(scales.view(), i)};
      };
      ops::add_and_norm(x[kGpu], {}, {weight[kGpu], std::nullopt, 0.25F}, out[kGpu], {},
                        {.fp8 = rounded(0)});
      quantize(out[kGpu], rounded(1));
      EXPECT_EQ(values_of<std::uint8_t>(rounded(0).values, DType::kFloat8E4M3),
                values_of<std::uint8_t>(rounded(1).values, DType::kFloat8E4M3));
      EXPECT_EQ(floats_of(select(scales.view(), 0)), floats_of(select(scales.view(), 1)));
    }
  }
}

TEST_F(Layers, AnAddendIsNormedAsByALaunchOfItsOwn) {
  for (const int width : {37, 128, 5376, 8200}) {
    for (const int side : {kCpu, kGpu}) {
      SCOPED_TRACE(testing::Message() << width << " " << side);
      const Twin x(Floats({5, width}, 1).view), same(Floats({5, width}, 1).view);
      const Twin addend(Floats({5, width}, 2).view, DType::kBFloat16);
      const Twin weights(Floats({2, width}, 3).view, DType::kBFloat16);
      const Twin out(Floats({5, width}).view), expected(Floats({5, width}).view);
      const ops::Norm first{select(weights[side], 0), std::nullopt, 0.5F};
      const ops::Norm second{select(weights[side], 1), std::nullopt, 0.25F};
      ops::add_and_norm(addend[side], {}, first, out[side], {});
      ops::add_and_norm(same[side], out[side], second, expected[side], {}, {.sum_scale = 3});
      ops::add_and_norm(x[side], addend[side], second, out[side], {},
                        {.addend_norm = first, .sum_scale = 3});
      EXPECT_EQ(floats_of(x[side]), floats_of(same[side]));
      EXPECT_EQ(floats_of(out[side]), floats_of(expected[side]));
    }
  }
}

TEST_F(Layers, GatedHeadsHaveTheBitsOfThreeLaunches) {
  constexpr auto kSilu = kernels::GateFunction::kSilu;
  for (const auto& [heads, dim] : {std::pair{48, 128}, {5, 256}, {3, 8}, {6, 24}, {72, 128}}) {
    for (const bool has_norm : {false, true}) {
      SCOPED_TRACE(testing::Message() << heads << " " << dim << " " << has_norm);
      const int width = heads * dim;
      const Twin x(Floats({5, width}, 1).view, DType::kBFloat16);
      const Twin same(Floats({5, width}, 1).view, DType::kBFloat16);
      const Twin gates(Floats({5, width}, 2).view, DType::kBFloat16);
      const Twin weight(Floats({dim}, 3).view, DType::kBFloat16);
      const runtime::Tensor bytes(DType::kFloat8E4M3, {2, 5, width}, Device::cuda());
      const runtime::Tensor scales(DType::kFloat32, {2, 5}, Device::cuda());
      const auto rounded = [&](int i) {
        return Weight{select(bytes.view(), i), select(scales.view(), i)};
      };
      const ops::Norm norm = has_norm ? ops::Norm{weight[kGpu], std::nullopt, 0.25F} : ops::Norm{};
      ops::gate_heads(split_last(x[kGpu], dim), norm, gates[kGpu], kSilu, rounded(0), {});
      ops::add_and_norm(split_last(same[kGpu], dim), {}, norm, split_last(same[kGpu], dim), {});
      ops::scale_rows(same[kGpu], same[kGpu], {.gates = gates[kGpu], .gate_function = kSilu}, {});
      quantize(same[kGpu], rounded(1));
      EXPECT_EQ(floats_of(x[kGpu]), floats_of(same[kGpu]));
      EXPECT_EQ(values_of<std::uint8_t>(rounded(0).values, DType::kFloat8E4M3),
                values_of<std::uint8_t>(rounded(1).values, DType::kFloat8E4M3));
      EXPECT_EQ(floats_of(select(scales.view(), 0)), floats_of(select(scales.view(), 1)));
    }
  }
}

TEST_F(Layers, HeadsAreNormedOnTheirWayIntoTheCache) {
  // Three tokens of a sequence, with 4:2 heads. Pages have one token each.
  std::vector<std::int32_t> numbers{2, 0, 1, 3, 0, 3};
  const Twin lists(view_of(numbers));
  for (const auto& [dim, pairs] : {std::pair{16, 8}, {96, 48}, {128, 64}, {256, 32}, {512, 256}}) {
    for (const int normed : {6, 8}) {
      SCOPED_TRACE(testing::Message() << dim << " " << normed);
      const Twin qkv(Floats({3, 8 * dim}, 1).view);
      const Twin weights(Floats({normed, dim}, 2).view);
      const Twin cos(Floats({3, pairs}, 3).view), sin(Floats({3, pairs}, 4).view);
      const Twin pools(Floats({6, 2 * dim}).view);
      for (const int side : {kCpu, kGpu}) {
        const auto heads = [&](int first, int count) {
          return slice(split_last(qkv[side], dim), 1, first, count);
        };
        const auto pool = [&](int first) {
          return one_by_one(split_last(slice(pools[side], 0, first, 3), dim));
        };
        ops::norm_and_append(
            heads(0, normed), {weights[side], std::nullopt, 0.25F}, heads(4, 2), heads(6, 2),
            {pool(0), pool(3), split_first(slice(lists[side], 0, 0, 3), 1),
             slice(lists[side], 0, 3, 1)},
            {slice(lists[side], 0, 4, 2), cos[side], sin[side], false, heads(0, 4), heads(0, 4)},
            {});
      }
      expect_close(slice(qkv[kGpu], 1, 0, 4 * dim), slice(qkv[kCpu], 1, 0, 4 * dim));
      expect_close(pools[kGpu], pools[kCpu]);
    }
  }
}

TEST_F(Layers, ScaledRowsMatchTheCpu) {
  for (const int width : {5, 2048, 4100}) {
    const Twin x(Floats({3, width}, 1).view, DType::kBFloat16);
    const Twin factors(Floats({3}, 2).view);
    const Twin out(Floats({3, width}, 3).view);
    for (const int side : {kCpu, kGpu}) {
      ops::scale_rows(x[side], out[side],
                      {.factor = 3,
                       .softcap = 2.0F,
                       .gates = one_by_one(factors[side]),
                       .gate_function = kernels::GateFunction::kSigmoid,
                       .addend = out[side]},
                      {});
    }
    expect_close(out[kGpu], out[kCpu]);
  }
}

TEST_F(Layers, ANormWorksInPlaceOnSomeHeads) {
  const Twin x(Floats({7, 3 * 24}, 1).view, DType::kBFloat16);
  const Twin weight(Floats({24}, 2).view, DType::kBFloat16);
  for (const int side : {kCpu, kGpu}) {
    const TensorView heads = slice(split_last(x[side], 24), 1, 1, 2);
    ops::add_and_norm(heads, std::nullopt, {weight[side], std::nullopt, 0.5F, false}, heads, {});
  }
  expect_close(x[kGpu], x[kCpu]);
}

TEST_F(Layers, EmbeddingsMatchTheCpuAndFollowForwardedIds) {
  std::vector<std::int32_t> ids{4, -2, 0, -1};
  std::vector<std::int32_t> earlier{3, 1};
  std::vector<std::int32_t> places{0, 1, 1, 2};
  const Twin tokens(view_of(ids));
  const Twin forwarded(view_of(earlier));
  const Twin positions(view_of(places));
  for (const int width : {5, 768, 4100}) {
    for (const DType dtype : kFloatTypes) {
      const Twin words(Floats({5, width}, 1).view, dtype);
      const Twin table(Floats({3, width}, 2).view, dtype);
      const Twin out(Floats({4, width}).view, DType::kFloat32);
      for (const int side : {kCpu, kGpu}) {
        ops::embedding({words[side], tokens[side], forwarded[side]},
                       {{table[side], positions[side]}}, out[side], {});
      }
      EXPECT_EQ(floats_of(out[kGpu]), floats_of(out[kCpu]));
    }
  }
}

TEST_F(Layers, CopiesFollowStridesAndNewMemoryIsZero) {
  Floats from({2, 2});
  std::iota(from.values.begin(), from.values.end(), 1.0F);
  const runtime::Tensor wide(DType::kFloat16, {2, 3}, Device::cuda());
  const runtime::Tensor turned(DType::kFloat16, {3, 2}, Device::cuda());
  ops::copy(swap_axes(from.view), slice(wide.view(), 1, 1, 2), {});
  ops::copy(swap_axes(wide.view()), turned.view(), {});
  EXPECT_THAT(floats_of(turned.view()), testing::ElementsAre(0, 0, 1, 2, 3, 4));
}

TEST_F(Layers, TooLargeATensorIsAnErrorThatLeavesTheGpuUsable) {
  EXPECT_THAT(
      [] {
        runtime::Tensor(DType::kFloat32, {1 << 20, 1 << 20}, Device::cuda());
      },
      fails_with(Error::Kind::kDevice, "cuda:0 has no memory for"));
  EXPECT_GT(runtime::free_memory(Device::cuda()), 0);
}

TEST_F(Layers, AQueueReplaysWorkThatRecurs) {
  const auto queue = runtime::open_queue(Device::cuda(), 0);
  Floats ones({1, 8});
  std::ranges::fill(ones.values, 1.0F);
  const Twin x(ones.view);
  const Twin addend(ones.view);
  const Twin out(ones.view);
  int calls = 0;
  const auto work = [&] {
    ++calls;
    const ops::Norm norm{select(addend[kGpu], 0), std::nullopt, 1, false};
    ops::add_and_norm(x[kGpu], addend[kGpu], norm, out[kGpu], queue->context());
    ops::add_and_norm(x[kGpu], addend[kGpu], norm, out[kGpu], queue->context());
  };
  for (const int key : {1, 1, 1, 2, 1, 1}) queue->repeat({key}, work);
  queue->set_mark(0);
  queue->wait_for(0);
  EXPECT_EQ(calls, 3);
  EXPECT_THAT(floats_of(x[kGpu]), testing::Each(13));
}

}  // namespace
}  // namespace fulmen::ops_test

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "attention_case.h"

namespace fulmen::kernels::cpu::test {
namespace {

class CpuAttention : public EveryIsa {};
INSTANTIATE_TEST_SUITE_P(, CpuAttention, EveryIsa::all(), EveryIsa::name);

constexpr std::array kDTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr std::array kLayouts{Layout::kContiguous, Layout::kHeadsFirst,
                              Layout::kStridedAndMisaligned};

void fill_token(Array& array, int row, double value) {
  for (int i = array.index(0, row, 0); i < array.index(0, row + 1, 0); ++i) array.set(i, value);
}

TEST_P(CpuAttention, TakesEveryHeadDim) {
  for (int dim = 1; dim <= kMaxHeadDim; ++dim) {
    SCOPED_TRACE(dim);
    AttentionCase c({.q_rows = 7, .k_rows = 9, .head_dim = dim}, kDTypes[dim % 3]);
    run_and_check(c);
  }
}

TEST_P(CpuAttention, MatchesOnRandomShapesAndOptions) {
  std::mt19937 random(2);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const int kv_heads = 1 + below(3);
    const Sizes sizes{1 + below(2),   1 + below(round % 4 == 0 ? 300 : 20),
                      1 + below(600), kv_heads * (1 + below(3)),
                      kv_heads,       1 + below(24)};
    AttentionCase c(sizes, kDTypes[below(3)], kLayouts[below(3)]);
    if (below(2) == 0) c.problem.window_left = below(300);
    if (below(3) != 0) c.problem.window_right = below(2) * below(100);
    const std::array offsets{below(700) - 100, below(100) - 50};
    if (below(3) == 0) c.problem.q_offsets.data = offsets.data();
    run_and_check(c);
  }
}

TEST_P(CpuAttention, GivesTheSameBitsForEveryThreadCount) {
  for (const int kv_heads : {1, 3}) {
    AttentionCase fresh({1, 900, 1100, 3, kv_heads, 8});
    fresh.problem.window_left = kv_heads == 1 ? kUnbounded : 400;
    fresh.problem.window_right = 0;
    AttentionCase one = fresh;
    one.run(1);
    Reference(one).expect_match();
    for (const int threads : {2, 7}) {
      AttentionCase many = fresh;
      many.run(threads);
      for (const auto result : {&AttentionCase::out, &AttentionCase::lse, &AttentionCase::dq,
                                &AttentionCase::dk, &AttentionCase::dv}) {
        EXPECT_TRUE((many.*result).bytes() == (one.*result).bytes()) << threads << " threads";
      }
    }
  }
}

TEST_P(CpuAttention, WritesHalfPrecisionAndNeedsNoLse) {
  for (const DType dtype : kDTypes) {
    AttentionCase c({2, 20, 30, 4, 2, 40}, dtype);
    c.run();
    Array rounded(c.q.shape(), dtype);
    attention_forward({c.problem, c.q.view(), c.k.view(), c.v.view(), rounded.view(), {}}, 1);
    EXPECT_TRUE(is_close(rounded, c.out.values()));
  }
}

TEST_P(CpuAttention, TakesABroadcastDoutAndNoDlse) {
  AttentionCase c({2, 20, 30, 4, 2, 40});
  c.dout.fill(1);
  c.dlse.fill(0);
  attention_forward(c.forward_params(), 1);
  float one = 1;
  AttentionBackwardParams params = c.backward_params();
  params.dout = {&one, 0, 0, 0, 0, DType::kFloat32};
  params.dlse = {};
  attention_backward(params, 1);
  Reference(c).expect_match();
}

TEST_P(CpuAttention, TakesZeroAndNegativeScales) {
  for (const float scale : {0.0F, -0.3F}) {
    AttentionCase c({.q_rows = 60, .k_rows = 150});
    c.problem.scale = scale;
    c.problem.window_right = 0;
    run_and_check(c);
  }
}

TEST_P(CpuAttention, EmptyRowsGiveZeroWhateverTheyHold) {
  for (const int keys : {0, 1, 20}) {
    AttentionCase c({.q_rows = keys + 1, .k_rows = keys});
    c.problem.window_right = 0;
    for (Array* input : {&c.q, &c.dout, &c.dlse}) fill_token(*input, 0, kNaN);
    run_and_check(c);
  }
}

TEST_P(CpuAttention, KeysWithoutQueriesGetZero) {
  AttentionCase none({.q_rows = 0, .k_rows = 5});
  run_and_check(none);
  AttentionCase c({.q_rows = 1, .k_rows = 2});
  c.pack({0, 0, 1}, {0, 1, 2});
  run_and_check(c);
  EXPECT_EQ(c.dk.values()[0], 0);
  EXPECT_EQ(c.dv.values()[0], 0);
}

TEST_P(CpuAttention, ARowWithMinusInfiniteLseGivesNoGradient) {
  AttentionCase c({.q_rows = 3, .k_rows = 5});
  for (Array* input : {&c.dout, &c.dlse}) fill_token(*input, 1, 0);
  attention_forward(c.forward_params(), 1);
  Reference reference(c);
  AttentionCase marked = c;
  for (Array* input : {&marked.q, &marked.out, &marked.dout}) fill_token(*input, 1, kNaN);
  fill_token(marked.lse, 1, -kInf);
  attention_backward(marked.backward_params(), 1);
  c.dq = marked.dq;
  c.dk = marked.dk;
  c.dv = marked.dv;
  reference.expect_match();
}

TEST_P(CpuAttention, HugeScoresOnOneKeyGiveItsValue) {
  for (const int dim : {64, 128}) {
    AttentionCase c({.q_rows = 1, .k_rows = 1, .head_dim = dim}, DType::kBFloat16);
    for (Array* input : {&c.q, &c.k, &c.v}) input->fill(133120);
    c.run();
    EXPECT_EQ(c.out.values(), c.v.values());
    EXPECT_EQ(c.dv.values(), c.dout.values());
  }
}

TEST_P(CpuAttention, BackwardSeesTheScoresThatMadeTheLse) {
  AttentionCase c({.q_rows = 50, .k_rows = 200, .head_dim = 72});
  c.problem.scale = 12345.6F;
  run_and_check(c, c.problem.scale * 72);
}

TEST_P(CpuAttention, VeryNegativeScoresGiveTheMean) {
  AttentionCase c({.q_rows = 1, .k_rows = 2, .head_dim = 128}, DType::kBFloat16);
  c.q.fill(32);
  c.k.fill(-32);
  run_and_check(c);
}

TEST_P(CpuAttention, LowLseGivesCorrectGradients) {
  AttentionCase c({.q_rows = 64, .k_rows = 64, .head_dim = 64}, DType::kBFloat16);
  std::mt19937 random(3);
  c.q.randomize(random, 4, 0.2);
  c.k.randomize(random, -3.75, 0.2);
  run_and_check(c);
}

TEST_P(CpuAttention, PackedSequencesOfOneKey) {
  AttentionCase c({.q_rows = 256, .k_rows = 3});
  c.pack({0, 76, 110, 256}, {0, 1, 2, 3});
  c.problem.window_right = 0;
  c.dlse.fill(0);
  run_and_check(c, 1);
}

TEST_P(CpuAttention, SpareRowsGetZeroWhateverTheyHold) {
  for (const std::vector<int>& offsets : {std::vector{1, 144, 144, 432, 444}, std::vector{5}}) {
    AttentionCase c({1, 446, 446, 2, 1, 8}, DType::kFloat16);
    c.pack(offsets, offsets);
    for (Array* input : {&c.q, &c.k, &c.v, &c.dout, &c.dlse}) {
      for (const int row : {0, 444, 445}) fill_token(*input, row, kNaN);
    }
    run_and_check(c);
  }
}

TEST_P(CpuAttention, NanSpreadsThroughItsOwnSequenceOnly) {
  for (const auto input : {&AttentionCase::q, &AttentionCase::k, &AttentionCase::v}) {
    AttentionCase c({.q_rows = 180, .k_rows = 180, .head_dim = 8});
    c.pack({0, 13, 170, 180}, {0, 13, 170, 180});
    fill_token(c.*input, 13, kNaN);
    run_and_check(c);
    EXPECT_TRUE(std::isnan(c.out.values()[c.out.index(0, 13, 0)]));
  }
}

TEST_P(CpuAttention, NanInKeysThatNoQuerySeesIsIgnored) {
  AttentionCase c({.q_rows = 4, .k_rows = 40});
  c.problem.has_q_offset = true;
  c.problem.q_offset = 23;
  c.problem.window_left = 4;
  c.problem.window_right = 0;
  for (Array* input : {&c.k, &c.v}) {
    for (const int row : {18, 27}) fill_token(*input, row, kNaN);
  }
  run_and_check(c);
}

TEST_P(CpuAttention, BadOffsetsStayInBounds) {
  const std::vector<std::vector<int>> lists{
      {-5, 10, 1 << 30, 20}, {30, 20, 10, 0}, {INT32_MIN, INT32_MAX, INT32_MIN, 7}};
  for (const std::vector<int>& offsets_q : lists) {
    for (const std::vector<int>& offsets_k : lists) {
      AttentionCase c({.q_rows = 30, .k_rows = 25});
      c.pack(offsets_q, offsets_k);
      c.run();
      for (Array* result : {&c.out, &c.dq, &c.dk, &c.dv}) {
        for (const double x : result->values()) ASSERT_FALSE(std::isnan(x));
      }
    }
  }
}

TEST_P(CpuAttention, TakesManyHeadsAndSequences) {
  AttentionCase heads({1, 1, 2, 65536, 1, 1});
  run_and_check(heads);
  AttentionCase batch({65536, 1, 2, 1, 1, 1});
  run_and_check(batch);
}

TEST_P(CpuAttention, TakesOffsetsPast32Bits) {
  constexpr int kRows = 3;
  constexpr int kDim = 32;
  constexpr std::int64_t kStride = (std::int64_t{1} << 30) + 1024;
  constexpr std::size_t kBytes = ((kRows - 1) * kStride + 1024) * 2;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "no room for 4 GiB of addresses";

  AttentionCase c({.q_rows = kRows, .k_rows = kRows, .head_dim = kDim}, DType::kFloat16);
  const auto copy = [](const HeadTensor& from, const HeadTensor& to) {
    for (int row = 0; row < kRows; ++row) {
      std::memcpy(to.at<std::uint16_t>(0, row, 0), from.at<std::uint16_t>(0, row, 0), 2 * kDim);
    }
  };
  AttentionBackwardParams p = c.backward_params();
  auto* next = static_cast<std::uint16_t*>(memory);
  for (HeadTensor* tensor : {&p.q, &p.k, &p.v, &p.dout, &p.dq, &p.dk, &p.dv}) {
    const HeadTensor spread{next, 0, kStride, 0, 1, DType::kFloat16};
    copy(*tensor, spread);
    *tensor = spread;
    next += kDim;
  }
  attention_forward({p.problem, p.q, p.k, p.v, p.out, p.lse}, 1);
  attention_backward(p, 1);
  copy(p.dq, c.dq.view());
  copy(p.dk, c.dk.view());
  copy(p.dv, c.dv.view());
  munmap(memory, kBytes);
  Reference(c).expect_match();
}

TEST_P(CpuAttention, LeavesTheCallersDenormalsAlone) {
  AttentionCase({.q_rows = 2, .k_rows = 2}).run();
  const volatile float smallest_normal = FLT_MIN;
  EXPECT_GT(smallest_normal / 2, 0);
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test

#include <gtest/gtest.h>

#include <cstring>
#include <utility>
#include <vector>

#include "kernels/cpu/paged/plan.h"
#include "paged_case.h"

namespace fulmen::kernels::cpu::test {
namespace {

class CpuPaged : public EveryIsa {};
INSTANTIATE_TEST_SUITE_P(, CpuPaged, EveryIsa::all(), EveryIsa::name);

TEST_P(CpuPaged, ServesAMixedBatchInEveryDtype) {
  for (const DType dtype : kCacheDtypes) {
    SCOPED_TRACE(name_of(dtype));
    Cache cache({1100, 13, 0, 600, 40, 530, 2}, {.dtype = dtype});
    cache.randomize();
    PagedCase(cache, {0, 1, 4, 5, 65, 65, 85, 90}, 2).expect_right();
  }
}

TEST_P(CpuPaged, TakesAnyPageSizeAndLayout) {
  for (const Layout layout :
       {Layout::kContiguous, Layout::kHeadsFirst, Layout::kStridedAndMisaligned}) {
    for (const int page_size : {1, 4, 7, 600}) {
      SCOPED_TRACE(page_size);
      Cache cache({530, 13, 70}, {page_size, 2, 16, DType::kBFloat16, layout});
      cache.randomize();
      PagedCase(cache, {0, 1, 3, 30}, 1).expect_right();
    }
  }
}

TEST_P(CpuPaged, TakesAnyHeadDim) {
  for (const int head_dim : {1, 7, 24, 64, 80, 100, 128, 240, 256}) {
    SCOPED_TRACE(head_dim);
    Cache cache({150, 33, 140}, {16, 1, head_dim, DType::kFloat8E4M3});
    cache.randomize();
    PagedCase(cache, {0, 1, 7, 27}, 1).expect_right();
  }
}

TEST_P(CpuPaged, TakesAnyHeadCounts) {
  for (const auto& [kv_heads, group] :
       {std::pair{40, 1}, {3, 3}, {2, 4}, {2, 7}, {1, 16}, {1, 71}, {1, 130}}) {
    SCOPED_TRACE(group);
    Cache cache({1030}, {16, kv_heads, 16});
    cache.randomize();
    PagedCase(cache, {0, 1}, group).expect_right();
  }
}

TEST_P(CpuPaged, KeepsToItsWindow) {
  Cache cache({1100, 520, 600, 3}, {});
  cache.randomize();
  const std::vector<std::pair<std::int64_t, std::int64_t>> windows{
      {0, 0}, {21, 0}, {550, 0}, {5, 9}, {kUnbounded, kUnbounded}};
  for (const auto& [left, right] : windows) {
    SCOPED_TRACE(left);
    PagedCase call(cache, {0, 1, 6, 106, 111}, 2);
    call.problem.window_left = left;
    call.problem.window_right = right;
    call.expect_right();
  }
}

TEST_P(CpuPaged, IgnoresWhatAWindowLeftBehind) {
  for (const int tokens : {1, 30}) {
    Cache cache({100}, {.page_size = 4});
    cache.randomize();
    const int first_seen = 100 - tokens - 20;
    for (int position = 0; position < first_seen; ++position) {
      cache.k.set(cache.index(0, position, 0), kNaN);
      cache.v.set(cache.index(0, position, 0), kNaN);
    }
    std::fill_n(cache.entries.begin(), first_seen / 4, -1);
    PagedCase call(cache, {0, tokens}, 1);
    call.problem.window_left = 20;
    call.expect_right();
  }
}

TEST_P(CpuPaged, PassesOnAVisibleNaN) {
  for (const DType dtype : kCacheDtypes) {
    Cache cache({1100}, {.dtype = dtype});
    cache.randomize();
    cache.k.set(cache.index(0, 700, 1), kNaN);
    PagedCase(cache, {0, 1}, 2).expect_right();
  }
}

TEST_P(CpuPaged, GivesTheSameBitsOnAnyNumberOfThreads) {
  Cache cache({3000, 700, 1200}, {16, 4, 64, DType::kFloat16});
  cache.randomize();
  PagedCase one(cache, {0, 1, 101, 121}, 2);
  one.run(1);
  for (const int threads : {2, 7, 64}) {
    PagedCase many(cache, one.cu_q, 2);
    many.run(threads);
    EXPECT_TRUE(many.out.bytes() == one.out.bytes()) << threads;
    EXPECT_TRUE(many.lse.bytes() == one.lse.bytes()) << threads;
  }
}

/// Computes `chunk` tokens of the first sequence from `first` on, beside one token of the second,
/// and compares their bits with those of the whole prompt.
void expect_chunk_matches(PagedCase& whole, Cache& cache, int first, int chunk) {
  cache.lengths[0] = first + chunk;
  PagedCase part(cache, {0, chunk, chunk + 1}, whole.problem.heads / whole.problem.kv_heads);
  part.problem.window_left = whole.problem.window_left;
  part.batch_invariant = true;
  for (int i = 0; i < part.q.index(0, chunk, 0); ++i) {
    part.q.set(i, whole.q.get(whole.q.index(0, first, 0) + i));
  }
  part.run(5);
  for (const auto result : {&PagedCase::out, &PagedCase::lse}) {
    const Array& expected = whole.*result;
    EXPECT_EQ(std::memcmp((part.*result).bytes().data(),
                          &expected.bytes()[expected.index(0, first, 0) * sizeof(float)],
                          expected.index(0, chunk, 0) * sizeof(float)),
              0)
        << chunk << " tokens from " << first;
  }
}

TEST_P(CpuPaged, BatchInvariantBitsIgnoreChunksNeighboursAndPages) {
  const std::vector<CacheShape> shapes{
      {16, 2, 32, DType::kBFloat16}, {16, 1, 80, DType::kFloat8E4M3}, {16, 1, 19, DType::kFloat32}};
  for (CacheShape shape : shapes) {
    Cache alone({1100}, shape);
    shape.page_size = 5;
    Cache shared({1100, 77}, shape, 9);
    alone.randomize();
    shared.randomize();
    for (const std::int64_t window : {kUnbounded, std::int64_t{530}}) {
      PagedCase whole(alone, {0, 1100}, 3);
      whole.problem.window_left = window;
      whole.batch_invariant = true;
      whole.run(1);
      for (const int first : {0, 17, 255, 510, 512, 1023, 1041}) {
        for (const int chunk : {1, 2, 5, 6, 59}) expect_chunk_matches(whole, shared, first, chunk);
      }
    }
  }
}

TEST(PagedPlan, GivesEveryThreadAShareOfOneDecode) {
  for (const auto& [length, kv_heads] : {std::pair{8192, 1}, {500, 12}}) {
    Cache cache({length}, {16, kv_heads, 64, DType::kBFloat16});
    const PagedCase call(cache, {0, 1}, 1);
    const PagedPlan plan = plan_paged_attention(call.problem, cache.pools().table, 4);
    EXPECT_EQ(plan.threads, 4);
    EXPECT_GE(plan.tasks.size(), 6);
  }
}

}  // namespace
}  // namespace fulmen::kernels::cpu::test

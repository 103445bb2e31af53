// The plans that the cost model chooses for dense attention.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <random>

#include "kernels/cuda/attention/sm80/plan.h"
#include "kernels/cuda/attention/sm90/plan.h"
#include "kernels/cuda/attention/small/plan.h"

namespace fulmen::kernels {
namespace {

using cuda::ScoreClass;
using sm90::DqMethod;

constexpr cuda::Launch kH100{.multiprocessors = 132, .architecture = 90, .shared_bytes = 227 << 10};

struct Call {
  AttentionBackwardParams params;
  AttentionProblem& problem = params.problem;
  ScoreModParams mod;

  Call(int batch, int queries, int keys, int heads, int kv_heads, int head_dim) {
    problem.batch = batch;
    problem.q_rows = queries;
    problem.k_rows = keys;
    problem.heads = heads;
    problem.kv_heads = kv_heads;
    mod.value_dim = problem.head_dim = head_dim;
  }

  /// The host never reads the offsets, so one number stands for all of them.
  Call& packed() {
    static constexpr std::int32_t kOffset = 0;
    problem.cu_seqlens_q = problem.cu_seqlens_k = {&kOffset, 0};
    return *this;
  }

  [[nodiscard]] auto tiled_forward() const {
    return sm90::plan_forward(problem, problem.head_dim, ScoreClass::kPlain, kH100.multiprocessors);
  }
  [[nodiscard]] auto tiled_backward() const {
    return sm90::plan_backward(params, mod, problem.head_dim, cuda::score_class(mod),
                               kH100.multiprocessors);
  }
  [[nodiscard]] auto small_forward(const cuda::Launch& launch = kH100) const {
    return small::plan_forward(problem, mod, problem.head_dim, launch);
  }
  [[nodiscard]] auto small_backward(const cuda::Launch& launch = kH100) const {
    return small::plan_backward(problem, mod, problem.head_dim, launch);
  }
};

TEST(Workload, CountsWhatIsSeen) {
  Call call(3, 4096, 4096, 8, 8, 128);
  EXPECT_EQ(cuda::Workload(call.problem).keys_per_query(), 4096);
  EXPECT_EQ(cuda::Workload(call.problem).key_steps(128, 64).mean, 64);
  call.problem.window_right = 0;
  EXPECT_EQ(cuda::Workload(call.problem).keys_per_query(), 2049);
  EXPECT_NEAR(cuda::Workload(call.problem).query_steps(128, 64).mean, 33, 1);
  call.problem.window_left = 99;
  EXPECT_EQ(cuda::Workload(call.problem).keys_per_query(), 100);
  EXPECT_EQ(cuda::Workload(Call(8, 4096, 4096, 8, 8, 128).packed().problem).keys_per_query(), 512);
}

TEST(AttentionPlan, SmallKernelsTakeTinySequencesAndFewQueriesOfLargeGroups) {
  for (const Call& call : {Call(4096, 16, 16, 8, 8, 64), Call(64, 1, 4096, 32, 4, 128)}) {
    EXPECT_LT(call.small_forward().time, call.tiled_forward().time);
    EXPECT_LT(call.small_backward().time, call.tiled_backward().time);
    EXPECT_LT(call.small_forward().time,
              sm80::forward_time(call.problem, call.problem.head_dim, false, kH100));
  }
  const Call large(64, 512, 512, 16, 16, 128);
  EXPECT_GT(large.small_forward().time, large.tiled_forward().time);
  EXPECT_GT(large.small_backward().time, large.tiled_backward().time);
}

TEST(AttentionPlan, KeysAreSplitOnlyWhenTilesCannotFillTheGpu) {
  const Call few(1, 256, 65536, 4, 4, 128);
  EXPECT_GE(few.tiled_forward().plan.splits, 8);
  EXPECT_GE(Call(1, 1, 65536, 8, 2, 128).small_forward().plan.splits, 32);
  EXPECT_EQ(Call(16, 4096, 4096, 16, 16, 128).tiled_forward().plan.splits, 1);
  EXPECT_EQ(Call(1, 256, 65536, 4, 4, 128).packed().tiled_forward().plan.splits, 1);
}

TEST(AttentionPlan, NarrowHeadsTakeTheTileThatTheirRowsFill) {
  for (const int head_dim : {32, 64, 96}) {
    EXPECT_FALSE(Call(256, 250, 250, 16, 16, head_dim).tiled_forward().plan.tall);
    EXPECT_TRUE(Call(256, 380, 380, 16, 16, head_dim).tiled_forward().plan.tall);
    for (const bool causal : {false, true}) {
      Call call(8, 2048, 2048, 32, 32, head_dim);
      if (causal) call.problem.window_right = 0;
      EXPECT_TRUE(call.tiled_forward().plan.tall);
    }
  }
}

TEST(AttentionPlan, OnlyAnAlignedBiasByItselfComesByTma) {
  alignas(16) static std::uint16_t memory[8];  // Never read.
  const auto takes = [](int head_dim, std::int64_t pitch, DType dtype, float softcap) {
    Call call(2, 300, 300, 4, 4, head_dim);
    call.mod.bias = {memory, 0, 300 * pitch, pitch, 1, dtype};
    call.mod.softcap = softcap;
    AttentionForwardParams params;
    params.problem = call.problem;
    params.q.dtype = DType::kFloat16;
    return sm90::takes_biased_build(params, call.mod);
  };
  EXPECT_TRUE(takes(128, 304, DType::kFloat16, 0));
  EXPECT_FALSE(takes(256, 304, DType::kFloat16, 0));
  EXPECT_FALSE(takes(128, 300, DType::kFloat16, 0));
  EXPECT_FALSE(takes(128, 304, DType::kFloat32, 0));
  EXPECT_FALSE(takes(128, 304, DType::kFloat16, 30));
}

TEST(AttentionPlan, LongSequencesSaveTheSecondPassUnlessDeterministic) {
  EXPECT_EQ(Call(1, 32768, 32768, 8, 8, 64).tiled_backward().plan.dq, DqMethod::kWarpgroup);
  EXPECT_EQ(Call(1, 32768, 32768, 8, 8, 128).tiled_backward().plan.dq, DqMethod::kFused);
  for (const int head_dim : {32, 64, 96, 128}) {
    Call call(1, 32768, 32768, 8, 8, head_dim);
    call.params.deterministic = true;
    EXPECT_EQ(call.tiled_backward().plan.dq, DqMethod::kSecondPass);
  }
}

TEST(AttentionPlan, TinyPackedSequencesGetNoPaddedSumsOfDq) {
  EXPECT_EQ(Call(65536, 131072, 131072, 16, 16, 64).packed().tiled_backward().plan.dq,
            DqMethod::kSecondPass);
}

TEST(AttentionPlan, SmallPlansCoverTheirRowsAndFitEveryGpu) {
  std::mt19937 dice(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same shapes on every run.
  const auto size = [&](int bits) {
    return 1 + static_cast<int>(dice() % (1U << (dice() % bits)));
  };
  for (int round = 0; round < 2000; ++round) {
    const int head_dim = 64 << (round % 3);
    const int kv_heads = size(4);
    const Call call(size(10), size(10), size(16), kv_heads * size(5), kv_heads, head_dim);
    const cuda::Launch gpu{.multiprocessors = 1 + size(8), .shared_bytes = (63 + size(8)) << 10};
    const int rows = small::packed_rows(call.problem, call.mod).count();

    const auto [forward, forward_time] = call.small_forward(gpu);
    // An infinite time leaves the call to the tiled kernels.
    ASSERT_TRUE(std::isfinite(forward_time) || gpu.shared_bytes < 99 << 10);
    if (!std::isfinite(forward_time)) continue;
    ASSERT_GE(forward.tiles * forward.warps * small::kSlabRows, rows);
    ASSERT_LE(forward.shared_bytes(head_dim), gpu.shared_bytes);

    const auto [backward, backward_time] = call.small_backward(gpu);
    if (!std::isfinite(backward_time)) continue;
    ASSERT_GE(backward.tiles * backward.slabs * small::kSlabRows, call.problem.k_rows);
    ASSERT_LE(backward.shared_bytes(head_dim), gpu.shared_bytes);
    ASSERT_LE(backward.key_splits, backward.tiles);
    ASSERT_LE(backward.row_splits, ceil_div(rows, small::kStep));
  }
}

}  // namespace
}  // namespace fulmen::kernels

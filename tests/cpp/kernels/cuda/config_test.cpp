// Which kernels a problem gets, and the scratch memory that they need.
#include <gtest/gtest.h>

#include <cstdint>

#include "kernels/cuda/attention/sm80/config.h"
#include "kernels/cuda/attention/sm90/backward/config.h"
#include "kernels/cuda/attention/sm90/forward/config.h"

namespace fulmen::kernels::sm90 {
namespace {

constexpr int kMultiprocessors = 132;

AttentionProblem dense(int batch, int length, int heads, int kv_heads, int head_dim) {
  AttentionProblem problem;
  problem.batch = batch;
  problem.q_rows = problem.k_rows = length;
  problem.heads = heads;
  problem.kv_heads = kv_heads;
  problem.head_dim = head_dim;
  return problem;
}

/// The host never reads the offsets, so one number stands for all of them.
AttentionProblem packed(int batch, int rows, int heads, int head_dim) {
  static constexpr std::int32_t kOffset = 0;
  AttentionProblem problem = dense(batch, rows, heads, heads, head_dim);
  problem.cu_seqlens_q = problem.cu_seqlens_k = {&kOffset, 0};
  return problem;
}

bool fused_dq(const AttentionProblem& problem, bool deterministic = false) {
  AttentionBackwardParams params;
  params.problem = problem;
  params.deterministic = deterministic;
  return fuses_dq(params, problem.head_dim);
}

double workspace_over_q(const AttentionProblem& problem) {
  const BackwardConfig config = backward_config(problem.head_dim, fused_dq(problem));
  AttentionBackwardParams params;
  params.problem = problem;
  ScoreModParams mod_params;
  mod_params.value_dim = problem.head_dim;
  return static_cast<double>(
             cuda::BackwardWorkspace(params, mod_params, config.cuts(), kMultiprocessors).bytes()) /
         (2.0 * problem.tensor_batch() * problem.q_rows * problem.heads * problem.head_dim);
}

TEST(Workload, CountsTheKeysThatTheMiddleQuerySees) {
  AttentionProblem problem = dense(3, 4096, 8, 8, 128);
  EXPECT_EQ(cuda::typical_workload(problem).keys_per_query, 4096);
  problem.window_right = 0;
  EXPECT_EQ(cuda::typical_workload(problem).keys_per_query, 2049);
  problem.window_left = 99;
  EXPECT_EQ(cuda::typical_workload(problem).keys_per_query, 100);
  EXPECT_EQ(cuda::typical_workload(packed(8, 4096, 8, 128)).keys_per_query, 512);
}

TEST(Pairing, NeverJoinsHeadsOfDifferentGroups) {
  constexpr TileShape kShape{128, 128};
  EXPECT_EQ(best_pairing(dense(1, 8192, 8, 2, 128), kShape), Pairing::kHeads);
  EXPECT_NE(best_pairing(dense(1, 8192, 6, 2, 128), kShape), Pairing::kHeads);
  EXPECT_NE(best_pairing(dense(1, 8192, 8, 8, 128), kShape), Pairing::kHeads);
}

TEST(BackwardConfig, DeterministicRunsUseNoAtomics) {
  for (const int head_dim : {64, 128}) {
    EXPECT_TRUE(fused_dq(dense(1, 32768, 8, 8, head_dim)));
    EXPECT_FALSE(fused_dq(dense(1, 32768, 8, 8, head_dim), true));
  }
}

TEST(BackwardConfig, SplitsKeysOnlyWhenTheyCannotFillTheGpu) {
  const DkvConfig config = backward_config(128, false).dkv;
  EXPECT_EQ(
      cuda::key_splits(dense(4, 4096, 32, 8, 128), config.keys(), config.queries, kMultiprocessors),
      1);
  EXPECT_EQ(
      cuda::key_splits(dense(1, 4096, 32, 1, 128), config.keys(), config.queries, kMultiprocessors),
      8);
}

TEST(ScoreClass, IsTheLeastThatServes) {
  float number = 0;
  ScoreModParams mod_params;
  mod_params.sinks.data = &number;
  EXPECT_EQ(cuda::score_class(mod_params), ScoreClass::kPlain);
  mod_params.softcap = 30;
  EXPECT_EQ(cuda::score_class(mod_params), ScoreClass::kArithmetic);
  EXPECT_EQ(cuda::single_option(mod_params, DType::kBFloat16), cuda::SingleOption::kSoftcap);
  mod_params.mask.data = &number;
  EXPECT_EQ(cuda::score_class(mod_params), ScoreClass::kAll);
  EXPECT_EQ(cuda::single_option(mod_params, DType::kBFloat16), cuda::SingleOption::kNone);
  mod_params.softcap = 0;
  EXPECT_EQ(cuda::score_class(mod_params), ScoreClass::kLoaded);
}

TEST(Sm80Config, WideHeadsTakeLongStepsUnlessThatCostsABlockOrDoesNotFit) {
  const auto long_steps = [](int kilobytes) {
    return sm80::takes_long_steps(256, {.shared_bytes = kilobytes << 10});
  };
  EXPECT_FALSE(long_steps(64));
  EXPECT_TRUE(long_steps(99));
  EXPECT_FALSE(long_steps(163));
  EXPECT_TRUE(long_steps(227));
}

TEST(BackwardWorkspace, StaysNearTheSizeOfQ) {
  EXPECT_LT(workspace_over_q(dense(1, 131072, 16, 16, 256)), 0.02);
  EXPECT_LT(workspace_over_q(dense(1, 131072, 16, 16, 128)), 2.1);
  EXPECT_LT(workspace_over_q(packed(65536, 131072, 16, 64)), 4.2);
}

}  // namespace
}  // namespace fulmen::kernels::sm90

// Which builds of the attention kernels a problem gets.
#include <gtest/gtest.h>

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

TEST(Pairing, NeverJoinsHeadsOfDifferentGroups) {
  constexpr TileShape kShape{128, 128};
  EXPECT_EQ(best_pairing(dense(1, 8192, 8, 2, 128), kShape), Pairing::kHeads);
  EXPECT_NE(best_pairing(dense(1, 8192, 6, 2, 128), kShape), Pairing::kHeads);
  EXPECT_NE(best_pairing(dense(1, 8192, 8, 8, 128), kShape), Pairing::kHeads);
}

TEST(BackwardConfig, SplitsKeysOnlyWhenTheyCannotFillTheGpu) {
  const DkvConfig config = two_pass_config(128).dkv;
  EXPECT_EQ(
      cuda::key_splits(dense(4, 4096, 32, 8, 128), config.keys(), config.queries, kMultiprocessors),
      1);
  EXPECT_EQ(
      cuda::key_splits(dense(1, 4096, 32, 1, 128), config.keys(), config.queries, kMultiprocessors),
      8);
  // 162 tiles would leave most of a second wave empty.
  EXPECT_EQ(
      cuda::key_splits(dense(1, 6788, 24, 3, 128), config.keys(), config.queries, kMultiprocessors),
      3);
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

}  // namespace
}  // namespace fulmen::kernels::sm90

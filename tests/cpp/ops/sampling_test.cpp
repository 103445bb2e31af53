#include "ops/layers/sampling.h"

#include <algorithm>

#include "cpp/ops/host_tensor.h"

namespace fulmen::ops_test {
namespace {

using kernels::kNoToken;
using kernels::SamplingRow;
using kernels::TokenAdjustment;
using testing::ElementsAre;
using testing::FieldsAre;

template <typename T>
TensorView words_of(std::vector<T>& rows) {
  return TensorView::contiguous(rows.data(), DType::kInt32, {std::ssize(rows), ops::kWordsIn<T>});
}

/// Samples the same logits under each row of settings.
struct Sampled {
  static constexpr int kWidth = 2;
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> top_tokens;
  Floats logprobs;
  Floats top_logprobs;
  std::vector<std::int32_t> history{0, 1, 2, kNoToken, -7};

  Sampled(const std::vector<float>& logits, std::vector<SamplingRow> rows,
          std::vector<TokenAdjustment> adjustments = {}, std::vector<std::int32_t> masks = {})
      : tokens(rows.size(), -7),
        top_tokens(rows.size() * kWidth, -7),
        logprobs({std::ssize(rows)}),
        top_logprobs({std::ssize(rows), kWidth}) {
    Floats all({std::ssize(rows), std::ssize(logits)});
    for (std::size_t i = 0; i < rows.size(); ++i) {
      std::ranges::copy(logits, &all.values[i * logits.size()]);
      rows[i].adjustments = static_cast<int>(adjustments.size());
    }
    ops::sample(all.view, {words_of(rows), words_of(adjustments), words_of(masks)},
                {view_of(tokens), logprobs.view, split_last(view_of(top_tokens), kWidth),
                 top_logprobs.view, view_of(history)},
                {});
  }
};

int token_of(const std::vector<float>& logits, const SamplingRow& row,
             const std::vector<TokenAdjustment>& adjustments = {}) {
  return Sampled(logits, {row}, adjustments).tokens[0];
}

std::vector<float> logs_of(std::vector<float> values) {
  for (float& value : values) value = std::log(value);
  return values;
}

/// Checks the counts of many draws to 4.5 standard deviations, and zeros exactly.
void expect_draws(const SamplingRow& settings, const std::vector<double>& weights) {
  constexpr int kDraws = 40000;
  std::vector<SamplingRow> rows(kDraws, settings);
  for (int i = 0; i < kDraws; ++i) rows[i].draw = i;
  const Sampled sampled(logs_of({0.1F, 0.4F, 0.05F, 0.3F, 0.15F}), rows);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (int token = 0; token < std::ssize(weights); ++token) {
    const double p = weights[token] / total;
    EXPECT_NEAR(std::ranges::count(sampled.tokens, token), kDraws * p,
                4.5 * std::sqrt(kDraws * p * (1 - p)))
        << "token " << token;
  }
}

TEST(Philox, GivesThePublishedNumbers) {
  EXPECT_THAT(kernels::philox({0, 0, 0, 0}, 0, 0),
              FieldsAre(0x6627e8d5U, 0xe169c58dU, 0xbc57ac4cU, 0x9b00dbd8U));
  EXPECT_THAT(
      kernels::philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0xa4093822, 0x299f31d0),
      FieldsAre(0xd16cfe09U, 0x94fdccebU, 0x5001e420U, 0x24126ea1U));
}

TEST(Sample, DrawsFollowTheTemperature) {
  expect_draws({.temperature = 1}, {10, 40, 5, 30, 15});
  expect_draws({.temperature = 0.5F}, {100, 1600, 25, 900, 225});
  for (const float tiny : {0.0F, 1e-4F, 1e-44F})
    expect_draws({.temperature = tiny}, {0, 1, 0, 0, 0});
}

TEST(Sample, EachFilterKeepsTheLikeliest) {
  expect_draws({.temperature = 1, .top_k = 3}, {0, 40, 0, 30, 15});
  expect_draws({.temperature = 1, .top_k = 99}, {10, 40, 5, 30, 15});
  expect_draws({.temperature = 1e30F, .top_k = 2}, {0, 1, 0, 1, 0});
  expect_draws({.temperature = 1, .top_p = 0.69F}, {0, 40, 0, 30, 0});
  expect_draws({.temperature = 1, .top_p = 0.71F}, {0, 40, 0, 30, 15});
  expect_draws({.temperature = 1, .top_p = 0}, {0, 1, 0, 0, 0});
  expect_draws({.temperature = 1, .min_p = 0.2F}, {10, 40, 0, 30, 15});
}

TEST(Sample, TopPSeesWhatTopKLeftAndMinPComesLast) {
  expect_draws({.temperature = 1, .top_k = 3, .top_p = 0.8F}, {0, 40, 0, 30, 0});
  expect_draws({.temperature = 1, .top_p = 0.8F, .min_p = 0.3F}, {0, 40, 0, 30, 15});
}

TEST(Sample, GreedyTakesTheFirstOfEquals) { EXPECT_EQ(token_of({1, 3, 3}, {}), 1); }

TEST(Sample, PenaltiesAndBiasesMoveLogits) {
  const SamplingRow row{.repetition_penalty = 2, .frequency_penalty = 0.5F, .presence_penalty = 1};
  EXPECT_EQ(kernels::adjusted_logit(8, {.in_prompt = 1}, row), 4);
  EXPECT_EQ(kernels::adjusted_logit(-8, {.in_prompt = 1}, row), -16);
  EXPECT_EQ(kernels::adjusted_logit(8, {.times_generated = 3, .bias = 2}, row), 2.5F);
  EXPECT_EQ(kernels::adjusted_logit(8, {.bias = 2}, row), 10);
  EXPECT_EQ(token_of({3, 4}, row, {{.token = 1, .in_prompt = 1}}), 0);
  EXPECT_EQ(token_of({3, 4}, row, {{.token = 2, .bias = 9}, {.token = -1, .bias = 9}}), 1);
}

TEST(Sample, AMaskLeavesOnlyItsTokensWhateverTheirBias) {
  const Sampled sampled({1, 4, 2, 3}, {{.mask = 0}, {.mask = 1}, {.mask = 2}, {}},
                        {{.token = 1, .bias = 9}}, {0b0101, 0b1100, 0b10000});
  EXPECT_THAT(sampled.tokens, ElementsAre(2, 3, kNoToken, 1));
}

TEST(Sample, LogprobsAreThoseOfTheUnchangedLogits) {
  std::vector<float> logits = logs_of({0.2F, 0.5F, 0.3F});
  for (float& logit : logits) logit += 100;
  const Sampled sampled(
      logits, {{.top_logprobs = 2, .temperature = 3, .top_k = 1}, {.given = 2, .top_logprobs = 1}},
      {{.token = 0, .bias = 50}});
  EXPECT_THAT(sampled.tokens, ElementsAre(0, 2));
  EXPECT_THAT(sampled.logprobs.values, near(logs_of({0.2F, 0.3F})));
  EXPECT_THAT(sampled.top_tokens, ElementsAre(1, 2, 1, -7));
  const auto top = sampled.top_logprobs.values.begin();
  EXPECT_THAT(std::vector(top, top + 3), near(logs_of({0.5F, 0.3F, 0.5F})));
}

TEST(Sample, ProcessedLogprobsAreThoseOfTheDraw) {
  const Sampled sampled(
      logs_of({0.1F, 0.2F, 0.15F, 0.55F}),
      {{.top_logprobs = 2, .scores_processed = 1, .temperature = 0.5F, .top_k = 2},
       {.top_logprobs = 2, .scores_processed = 1, .top_k = 2}},
      {{.token = 3, .bias = -INFINITY}});
  EXPECT_THAT(sampled.top_tokens, ElementsAre(1, 2, 1, 2));
  const std::vector<float> expected = logs_of({0.64F, 0.36F, 0.2F / 0.45F, 0.15F / 0.45F});
  EXPECT_THAT(sampled.top_logprobs.values, near(expected));
  EXPECT_THAT(sampled.logprobs.values, near({expected[sampled.tokens[0] - 1], expected[2]}));
}

TEST(Sample, ATokenInTheHistoryIsCountedOnce) {
  std::vector<SamplingRow> rows;
  for (const int place : {-1, 0, 1, 3, 99}) {
    rows.push_back({.frequency_penalty = 1, .uncounted_at = place});
  }
  rows[1].keep_at = 4;
  EXPECT_THAT(Sampled({4, 3.5F, 2}, rows, {{.token = 2}}).tokens, ElementsAre(0, 1, 0, 0, 0));
  const Sampled counted({5, 3.5F, 2}, rows, {{.token = 0, .times_generated = 1}});
  EXPECT_THAT(counted.tokens, ElementsAre(0, 1, 0, 0, 0));
  EXPECT_THAT(counted.history, ElementsAre(0, 1, 2, kNoToken, 1));
}

TEST(Sample, BothRunsOfTheHistoryAreCounted) {
  // The history starts 0, 1, 2. The second row counts 0 twice, and the last counts 1 twice too.
  const std::vector<SamplingRow> rows{
      {.frequency_penalty = 1, .uncounted_at = 0, .drafts_at = 1, .drafts = 2},
      {.frequency_penalty = 1, .uncounted_at = 0, .drafts_at = 0, .drafts = 1},
      {.frequency_penalty = 1, .uncounted_at = 0, .uncounted = 2, .drafts_at = 0, .drafts = 2}};
  for (const int listed : {0, 1, 2}) {
    EXPECT_THAT(Sampled({5, 3.5F, 3.25F}, rows, {{.token = listed}}).tokens, ElementsAre(0, 1, 2));
  }
}

TEST(Sample, LogitsWithNothingToChooseGiveNoToken) {
  for (const SamplingRow& row :
       {SamplingRow{}, SamplingRow{.top_logprobs = 2, .temperature = 1, .top_p = 0.5F},
        SamplingRow{.given = 0, .top_logprobs = 2}}) {
    EXPECT_EQ(token_of({1, NAN, 2}, row), kNoToken);
    EXPECT_EQ(token_of({1, INFINITY}, row), kNoToken);
    EXPECT_EQ(token_of({-INFINITY, -INFINITY}, row), kNoToken);
  }
  EXPECT_EQ(token_of({-INFINITY, -5}, {.temperature = 1}), 1);
}

}  // namespace
}  // namespace fulmen::ops_test

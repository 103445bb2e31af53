// The GPU's sampler against the CPU's, which has the tests of the rules themselves.
#include "ops/layers/sampling.h"

#include <span>

#include "cuda/ops/on_gpu.h"

namespace fulmen::ops_test {
namespace {

using kernels::SamplingRow;
using kernels::TokenAdjustment;
using Sampling = OnGpu;

template <typename T>
TensorView words_of(std::vector<T>& rows) {
  return TensorView::contiguous(rows.data(), DType::kInt32, {std::ssize(rows), ops::kWordsIn<T>});
}

/// Every mix of the options, over some draws.
std::vector<SamplingRow> all_settings(int vocabulary, int adjustments) {
  std::vector<SamplingRow> rows;
  for (std::uint32_t i = 0; i < 256; ++i) {
    rows.push_back({.given = i % 37 == 5 ? vocabulary / 2 : kernels::kNoToken,
                    .top_logprobs = std::array{-1, 0, 5}[i % 3],
                    .scores_processed = i >= 128 && i % 5 != 1 ? 1 : 0,
                    .temperature = std::array{0.0F, 1e-40F, 0.5F, 0.7F, 1.0F}[i % 5],
                    .top_k = std::array{0, 1, 7, 50}[i % 4],
                    .top_p = std::array{1.0F, 0.9F, 0.5F, 0.0F}[i / 4 % 4],
                    .min_p = i / 16 % 2 == 0 ? 0.0F : 0.05F,
                    .repetition_penalty = 1.5F,
                    .frequency_penalty = 0.25F,
                    .adjustments = i / 32 % 2 == 0 ? 0 : adjustments,
                    .mask = i / 64 % 2 == 0 ? -1 : static_cast<int>(i % 2),
                    .keep_at = static_cast<int>(256 + i),
                    .uncounted_at = i % 7 < 2 ? -1 : static_cast<int>(i),
                    .uncounted = i < 200 ? static_cast<int>(i % 11) : 1,
                    .drafts_at = static_cast<int>(i * 9 / 10),
                    .drafts = static_cast<int>(i % 13),
                    .seed_low = 7,
                    .draw = i});
  }
  return rows;
}

/// `coarse` logits are whole numbers, so that many tie. Few rows `at_once` get a cluster each.
void compare(int vocabulary, bool coarse, int at_once = 256) {
  SCOPED_TRACE(testing::Message() << vocabulary << " tokens, coarse " << coarse);
  std::vector<TokenAdjustment> adjustments;
  for (int token = 0; token < vocabulary; token += 3) {
    adjustments.push_back({token, token % 2, token % 5, token % 7 == 1 ? -INFINITY : 1.0F});
  }
  std::vector<SamplingRow> settings =
      all_settings(vocabulary, static_cast<int>(adjustments.size()));
  const std::int64_t rows = std::ssize(settings);
  const int width = std::min(vocabulary, 5);
  std::vector<std::uint32_t> bits(2 * kernels::mask_words(vocabulary));
  std::ranges::generate(bits, std::mt19937(1));

  Floats values({rows, vocabulary}, 2);
  for (float& x : values.values) x = coarse ? std::round(3 * x) : 5 * x;
  for (const auto& [row, bad] : {std::pair{10, NAN}, {11, -NAN}, {12, INFINITY}, {13, -INFINITY}}) {
    values.values[row * vocabulary + vocabulary / 3] = bad;
  }
  std::vector<std::int32_t> blank(rows * width, -7);

  std::vector<std::int32_t> earlier(2 * rows);
  for (int row = 0; row < rows; ++row) {
    const auto logits = std::span(values.values).subspan(row * vocabulary, vocabulary);
    earlier[row] = static_cast<int>(std::ranges::max_element(logits) - logits.begin());
  }

  const Twin history(view_of(earlier));
  const Twin logits(values.view);
  const Twin rules[] = {
      Twin(words_of(settings)), Twin(words_of(adjustments)),
      Twin(TensorView::contiguous(bits.data(), DType::kInt32, {2, std::ssize(bits) / 2}))};
  const Twin tokens(first_rows(view_of(blank), rows));
  const Twin top_tokens(split_last(view_of(blank), width));
  const Twin logprobs(Floats({rows}, 3).view);
  const Twin top_logprobs(Floats({rows, width}, 3).view);
  for (const int side : {kCpu, kGpu}) {
    for (int first = 0; first < rows; first += at_once) {
      const auto own = [&](const Twin& all) { return slice(all[side], 0, first, at_once); };
      ops::sample(own(logits), {own(rules[0]), rules[1][side], rules[2][side]},
                  {own(tokens), own(logprobs), own(top_tokens), own(top_logprobs), history[side]},
                  {});
    }
  }

  const auto ints = [](const TensorView& view) { return values_of<int>(view, DType::kInt32); };
  const std::vector<int> chosen = ints(tokens[kCpu]);
  EXPECT_EQ(ints(tokens[kGpu]), chosen);
  EXPECT_EQ(ints(history[kGpu]), ints(history[kCpu]));
  EXPECT_THAT(floats_of(logprobs[kGpu]), near(floats_of(logprobs[kCpu])));
  for (int row = 0; row < rows; ++row) {
    if (chosen[row] == kernels::kNoToken) continue;
    ASSERT_EQ(ints(select(top_tokens[kGpu], row)), ints(select(top_tokens[kCpu], row))) << row;
    ASSERT_THAT(floats_of(select(top_logprobs[kGpu], row)),
                near(floats_of(select(top_logprobs[kCpu], row))));
  }
}

TEST_F(Sampling, SmallVocabulariesGiveTheCpusTokens) {
  for (const int vocabulary : {1, 2, 33, 1025}) {
    compare(vocabulary, false);
    compare(vocabulary, true);
  }
}

TEST_F(Sampling, LargeVocabulariesGiveTheCpusTokens) {
  compare(50257, true);
  compare(50257, true, 32);
  compare(128256, false, 8);
}

}  // namespace
}  // namespace fulmen::ops_test

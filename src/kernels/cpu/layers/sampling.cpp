// Chooses a token from each row of logits. Every filter becomes a least weight, so that only the
// few tokens near the top are ever sorted.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/simd/isa.h"
#include "kernels/cpu/tasks.h"

namespace fulmen::kernels::cpu {
namespace {

using Row = std::span<float>;

/// The first of the largest logits, or kNoToken.
int likeliest(Row logits) {
  int best = kNoToken;
  float largest = -kInfinity;
  for (int i = 0; i < std::ssize(logits); ++i) {
    if (logits[i] <= largest) continue;
    if (!std::isfinite(logits[i])) return kNoToken;
    best = i;
    largest = logits[i];
  }
  return best;
}

float log_sum_exp(Row logits, float largest) {
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return largest + static_cast<float>(std::log(sum));
}

/// The k-th largest. `spare` is as long as `values`.
float kth_largest(Row values, int k, float* spare) {
  std::partial_sort_copy(values.begin(), values.end(), spare, spare + k, std::greater());
  return spare[k - 1];
}

double sum_from(Row weights, float least) {
  double sum = 0;
  for (const float weight : weights) sum += weight >= least ? weight : 0;
  return sum;
}

/// The least weight in the smallest set that has `share` of the weights from `least` up.
float nucleus_edge(Row weights, float least, float share, float* spare) {
  const double total = sum_from(weights, least);
  // All the weights below this can't add up to what may be left out. The largest weight is 1.
  const auto negligible = static_cast<float>((1 - share) * total / std::ssize(weights) / 2);
  const float floor = std::max(least, negligible);
  float* end = std::copy_if(weights.begin(), weights.end(), spare,
                            [floor](float weight) { return weight >= floor; });
  std::sort(spare, end, std::greater());
  double sum = 0;
  for (const float weight : Row(spare, end)) {
    sum += weight;
    if (sum >= share * total) return weight;
  }
  return floor;
}

/// Turns the logits into weights, of which the largest is 1 and those that a filter drops are 0.
void weigh(Row logits, float largest, const SamplingRow& settings, float* spare) {
  const bool has_top_k = settings.top_k > 0 && settings.top_k < std::ssize(logits);
  // Top-k compares logits, which a high temperature could round to equal weights.
  const float lowest = has_top_k ? kth_largest(logits, settings.top_k, spare) : -kInfinity;
  const Row weights = logits;
  for (float& x : weights) x = x < lowest ? 0 : std::exp((x - largest) / settings.temperature);

  float least = std::numeric_limits<float>::min();
  if (settings.top_p < 1) least = nucleus_edge(weights, least, settings.top_p, spare);
  least = std::max(least, settings.min_p);
  for (float& x : weights) x = x >= least ? x : 0;
}

int draw(Row weights, int best, const SamplingRow& settings) {
  const double target = uniform_number(settings) * sum_from(weights, 0);
  double sum = 0;
  for (int i = 0; i < std::ssize(weights); ++i) {
    sum += weights[i];
    if (sum > target) return i;
  }
  return best;
}

void adjust(const SamplingParams& params, const SamplingRow& settings, Row logits) {
  if (const std::uint32_t* mask = mask_of(params, settings)) {
    for (int token = 0; token < params.vocabulary; ++token) {
      if (!is_allowed(mask, token)) logits[token] = -kInfinity;
    }
  }
  const Uncounted uncounted(params, settings);
  std::array<bool, Uncounted::kLongest> is_counted{};
  const Range run = adjustment_run(params, settings);
  for (TokenAdjustment entry : std::span(params.adjustments + run.begin, run.size())) {
    if (entry.token < 0 || entry.token >= params.vocabulary) continue;
    uncounted.count(entry, is_counted.data());
    logits[entry.token] = adjusted_logit(logits[entry.token], entry, settings);
  }
  for (int i = 0; i < uncounted.size(); ++i) {
    const TokenAdjustment entry = uncounted.new_entry(i);
    if (is_counted[i] || entry.times_generated == 0) continue;
    logits[entry.token] = adjusted_logit(logits[entry.token], entry, settings);
  }
}

/// Overwrites `logits`. Unless `processed` is empty, it gets the logits that the token is drawn by.
int choose(const SamplingParams& params, const SamplingRow& settings, Row logits, Row processed,
           float* spare) {
  adjust(params, settings, logits);
  std::copy_n(logits.begin(), processed.size(), processed.begin());
  const int best = likeliest(logits);
  if (best == kNoToken || !(settings.temperature > 0)) return best;
  const float largest = logits[best];
  weigh(logits, largest, settings, spare);
  for (int i = 0; i < std::ssize(processed); ++i) {
    processed[i] = logits[i] > 0 ? (processed[i] - largest) / settings.temperature : -kInfinity;
  }
  return draw(logits, best, settings);
}

void list_likeliest(const SamplingParams& params, int row, Row logits, float log_total,
                    std::int32_t* order) {
  const int count = min(params.settings[row].top_logprobs, params.top_width);
  std::iota(order, order + params.vocabulary, 0);
  std::partial_sort(order, order + count, order + params.vocabulary, [logits](int a, int b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  const std::int64_t first = std::int64_t{row} * params.top_width;
  for (int i = 0; i < count; ++i) {
    params.top_tokens[first + i] = order[i];
    params.top_logprobs[first + i] = logits[order[i]] - log_total;
  }
}

int sample_row(const SamplingParams& params, int row) {
  const SamplingRow& settings = params.settings[row];
  const int size = params.vocabulary;
  const Row scored(params.logits + std::int64_t{row} * size, size);
  const bool scores = settings.top_logprobs >= 0;
  Scratch scratch;
  float* spare = scratch.array<float>(size);
  const Row logits = scores ? Row(scratch.array<float>(size), size) : scored;
  if (scores) std::ranges::copy(scored, logits.begin());

  const Row processed = scores && settings.scores_processed != 0 ? scored : Row();
  const int token = settings.given == kNoToken ? choose(params, settings, logits, processed, spare)
                                               : clamped(settings.given, 0, size - 1);
  if (!scores || token == kNoToken) return token;
  const int best = likeliest(scored);
  if (best == kNoToken) return kNoToken;
  const float log_total = log_sum_exp(scored, scored[best]);
  params.logprobs[row] = scored[token] - log_total;
  if (settings.top_logprobs > 0) {
    list_likeliest(params, row, scored, log_total, scratch.array<std::int32_t>(size));
  }
  return token;
}

}  // namespace

void sample(const SamplingParams& params, int threads) {
  const double cost = kCostPerElement * params.rows * params.vocabulary;
  parallel_for(params.rows, useful_threads(cost, threads), [&](std::int64_t row) {
    [[maybe_unused]] const FlushDenormals mode;
    store_token(params, static_cast<int>(row), sample_row(params, static_cast<int>(row)));
  });
}

}  // namespace fulmen::kernels::cpu

#include "engine/speculative/policy.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace fulmen::engine {
namespace {

/// The share of its evidence that a rate loses in each step.
constexpr double kForgetting = 0.004;
/// A rate follows about this many of the latest trials.
constexpr double kMostTrials = 64;
constexpr std::int64_t kStepsUntilStale = 512;
/// A shape's first run loads its kernels, and its second captures its graph. A round's cost is the
/// least of its times. A plain step's is the median, as one that ran ahead can seem too short.
constexpr std::size_t kRoundSamples = 3;
constexpr std::size_t kPlainSamples = 5;
/// Less isn't worth the end of running ahead.
constexpr double kLeastSpeedup = 1.02;

int rounded_log2(double value, int steps_in_octave) {
  return static_cast<int>(std::lround(steps_in_octave * std::log2(value)));
}

}  // namespace

void DraftPolicy::Rate::add(int more_successes, int more_trials) {
  successes += more_successes;
  trials += more_trials;
  if (trials > kMostTrials) scale(kMostTrials / trials);
}

double DraftPolicy::Acceptance::expected(int drafts) const {
  const double rate = first.value(1);
  // While first drafts fail, later ones are never tried, and can't be assumed to be sure.
  const double later_rate = later.value(std::sqrt(rate));
  double tokens = 0;
  for (int i = 0; i < drafts; ++i) tokens = 1 + tokens * later_rate;
  return tokens * rate;
}

DraftPlan DraftPolicy::choose(const Load& load, const KindCounts& candidates) const {
  const int room = most_tokens_ - load.sequences;
  if (!adaptive_) {
    const int all = std::max(std::reduce(candidates.begin(), candidates.end()), 1);
    return {std::min(most_drafts_, room / all), candidates};
  }
  if (load.sequences == 0 || !plain_seconds(load)) return {};

  std::array<int, kDraftKinds> kinds{};
  std::iota(kinds.begin(), kinds.end(), 0);
  std::ranges::sort(kinds, std::greater(), [&](int kind) { return acceptance_[kind].expected(2); });
  DraftPlan best;
  double best_speedup = kLeastSpeedup;
  for (int drafts = 1; drafts <= most_drafts_; ++drafts) {
    if (!is_usual_count(drafts, most_drafts_)) continue;
    DraftPlan plan{drafts};
    int all = 0;
    double tokens = load.sequences;
    for (const int kind : kinds) {
      const int count = plan.sequences[kind] = std::min(candidates[kind], (room - all) / drafts);
      if (count == 0) continue;
      all += count * drafts;
      tokens += count * acceptance_[kind].expected(drafts);
      const std::optional<double> steps = cost(load, all, drafts == 1);
      if (!steps || tokens / load.sequences / *steps <= best_speedup) continue;
      best_speedup = tokens / load.sequences / *steps;
      best = plan;
    }
  }
  return best;
}

void DraftPolicy::count(int kind, int drafted, int accepted) {
  acceptance_[kind].first.add(std::min(accepted, 1), 1);
  if (accepted > 0) acceptance_[kind].later.add(accepted - 1, std::min(accepted, drafted - 1));
}

void DraftPolicy::time(const Load& load, int drafts, std::optional<double> seconds) {
  ++steps_;
  for (Acceptance& each : acceptance_) {
    each.first.scale(1 - kForgetting);
    each.later.scale(1 - kForgetting);
  }
  if (!seconds) return;
  if (drafts == 0) {
    add_sample(plain_[plain_cell(load)], *seconds, kPlainSamples);
  } else if (const std::optional<double> plain = plain_seconds(load)) {
    add_sample(costs_[round_cell(load, drafts)], *seconds / *plain, kRoundSamples);
  }
}

DraftPolicy::Cell DraftPolicy::plain_cell(const Load& load) {
  constexpr double kKeysThatHardlyCount = 4096;
  return {rounded_log2(load.sequences, 3),
          rounded_log2(static_cast<double>(load.keys) + kKeysThatHardlyCount, 2)};
}

DraftPolicy::Cell DraftPolicy::round_cell(const Load& load, int drafts) {
  return {rounded_log2(load.sequences, 1), rounded_log2(drafts, 2)};
}

bool DraftPolicy::is_fresh(const Samples& samples) const {
  return steps_ - samples.step < kStepsUntilStale;
}

void DraftPolicy::add_sample(Samples& samples, double value, std::size_t most) const {
  std::vector<double>& values = samples.values;
  if (!is_fresh(samples)) values.clear();
  if (values.size() == most) values.erase(values.begin());
  values.push_back(value);
  samples.step = steps_;
}

std::optional<double> DraftPolicy::plain_seconds(const Load& load) const {
  const auto entry = plain_.find(plain_cell(load));
  if (entry == plain_.end() || !is_fresh(entry->second)) return std::nullopt;
  std::vector<double> sorted = entry->second.values;
  if (sorted.size() < kPlainSamples) return std::nullopt;
  std::ranges::sort(sorted);
  return sorted[kPlainSamples / 2];
}

/// Drafts that have not been timed are taken to cost what the next fewer do, if those are at least
/// half as many.
std::optional<double> DraftPolicy::cost(const Load& load, int drafts, bool is_least) const {
  const Cell cell = round_cell(load, drafts);
  for (auto entry = costs_.upper_bound(cell); entry != costs_.begin();) {
    const auto& [known, samples] = *--entry;
    if (known.first != cell.first || (!is_least && known.second < cell.second - 2)) break;
    if (samples.values.size() < kRoundSamples || !is_fresh(samples)) continue;
    return std::max(std::ranges::min(samples.values), 1.0);
  }
  return is_least ? std::optional(1.0) : std::nullopt;
}

}  // namespace fulmen::engine

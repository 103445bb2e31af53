#include "engine/speculative/policy.h"

#include <algorithm>
#include <bit>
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

bool is_within(double factor, double a, double b) { return a <= b * factor && b <= a * factor; }

}  // namespace

void DraftPolicy::Rate::add(int more_successes, int more_trials) {
  successes += more_successes;
  trials += more_trials;
  if (trials > kMostTrials) scale(kMostTrials / trials);
}

double DraftPolicy::Acceptance::expected(int drafts) const {
  double tokens = 0;
  for (int i = 0; i < drafts; ++i) tokens = 1 + tokens * later.value();
  return tokens * first.value();
}

void DraftPolicy::Samples::add(double value, std::size_t most, std::int64_t now) {
  if (values.size() == most) values.erase(values.begin());
  values.push_back(value);
  step = now;
}

DraftPlan DraftPolicy::choose(const Load& load, const KindCounts& candidates) const {
  const int room = most_tokens_ - load.sequences;
  if (!adaptive_) {
    const int all = std::max(std::reduce(candidates.begin(), candidates.end()), 1);
    return {std::min(most_drafts_, room / all), candidates};
  }
  if (!plain_seconds(load)) return {};

  std::array<int, kDraftKinds> kinds{};
  std::iota(kinds.begin(), kinds.end(), 0);
  std::ranges::sort(kinds, std::greater(), [&](int kind) { return acceptance_[kind].expected(2); });
  DraftPlan best;
  double best_speedup = kLeastSpeedup;
  for (int drafts = 1; drafts <= most_drafts_; ++drafts) {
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
    if (!is_like_plain(load)) plain_ = {}, plain_load_ = load;
    plain_.add(*seconds, kPlainSamples, steps_);
  } else if (const std::optional<double> plain = plain_seconds(load)) {
    Samples& samples = costs_[cell_of(load, drafts)];
    if (!is_fresh(samples)) samples = {};
    samples.add(*seconds / *plain, kRoundSamples, steps_);
  }
}

DraftPolicy::Cell DraftPolicy::cell_of(const Load& load, int drafts) {
  return {std::bit_width(static_cast<unsigned>(load.sequences)),
          static_cast<int>(std::lround(2 * std::log2(drafts)))};
}

bool DraftPolicy::is_fresh(const Samples& samples) const {
  return steps_ - samples.step < kStepsUntilStale;
}

bool DraftPolicy::is_like_plain(const Load& load) const {
  constexpr double kKeysThatHardlyCount = 4096;
  return is_fresh(plain_) && is_within(1.25, load.sequences, plain_load_.sequences) &&
         is_within(1.5, static_cast<double>(load.keys) + kKeysThatHardlyCount,
                   static_cast<double>(plain_load_.keys) + kKeysThatHardlyCount);
}

std::optional<double> DraftPolicy::plain_seconds(const Load& load) const {
  if (plain_.values.size() < kPlainSamples || !is_like_plain(load)) return std::nullopt;
  std::vector<double> sorted = plain_.values;
  std::ranges::sort(sorted);
  return sorted[kPlainSamples / 2];
}

/// Drafts that have not been timed are taken to cost what the next fewer do, if those are at least
/// half as many.
std::optional<double> DraftPolicy::cost(const Load& load, int drafts, bool is_least) const {
  const Cell cell = cell_of(load, drafts);
  for (auto entry = costs_.upper_bound(cell); entry != costs_.begin();) {
    const auto& [known, samples] = *--entry;
    if (known.first != cell.first || (!is_least && known.second < cell.second - 2)) break;
    if (samples.values.size() < kRoundSamples || !is_fresh(samples)) continue;
    return std::max(std::ranges::min(samples.values), 1.0);
  }
  return is_least ? std::optional(1.0) : std::nullopt;
}

}  // namespace fulmen::engine

// Decides how many drafts a step verifies, and for which sequences, from the acceptance and the
// times that it has seen. It reads no clock and touches no tensors.
//
// It picks the plan with the most expected tokens a second. What it has not seen, or has forgotten,
// it assumes to be good, so it tries each plan that might pay and then learns the truth. Forgetting
// sets what that costs: drafts that are never accepted lose about kForgetting of the time for each
// kind.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace fulmen::engine {

/// Drafts are sorted into kinds, such as by the length of their match, each with its own
/// acceptance.
inline constexpr int kDraftKinds = 4;
using KindCounts = std::array<int, kDraftKinds>;

/// Each number of drafts needs its own graphs, so a policy keeps to the most, and to those that
/// give a sequence 2, 3, 4, 6, 8, 12 and so on tokens.
constexpr bool is_usual_count(int drafts, int most) {
  const auto tokens = static_cast<unsigned>(1 + drafts);
  return drafts == most || std::has_single_bit(tokens % 3 == 0 ? tokens / 3 : tokens);
}

/// A step that only decodes.
struct Load {
  int sequences = 0;
  std::int64_t keys = 0;  ///< In all of them.
};

struct DraftPlan {
  int drafts = 0;          ///< For each sequence that gets any.
  KindCounts sequences{};  ///< How many of each kind do.
};

class DraftPolicy {
 public:
  /// A step has at most `most_tokens`, drafts included. Unless it is `adaptive`, the policy always
  /// plans as many drafts as fit.
  DraftPolicy(int most_drafts, int most_tokens, bool adaptive)
      : most_drafts_(most_drafts), most_tokens_(most_tokens), adaptive_(adaptive) {}

  /// `candidates` are the sequences for which drafts can be made.
  [[nodiscard]] DraftPlan choose(const Load& load, const KindCounts& candidates) const;

  void count(int kind, int drafted, int accepted);
  /// A step has ended, with this many drafts in all. It has no time if it did other work too.
  void time(const Load& load, int drafts, std::optional<double> seconds);

 private:
  struct Rate {
    double successes = 0;
    double trials = 0;

    [[nodiscard]] double value(double prior) const { return (successes + prior) / (trials + 1); }
    void scale(double factor) { *this = {successes * factor, trials * factor}; }
    void add(int more_successes, int more_trials);
  };
  /// Of a round's first draft, and of each later one once the one before is accepted.
  struct Acceptance {
    Rate first, later;

    [[nodiscard]] double expected(int drafts) const;
  };
  /// The latest few.
  struct Samples {
    std::vector<double> values;
    std::int64_t step = 0;  ///< Of the last.
  };
  /// Two logarithms, rounded, so that like steps share their times.
  using Cell = std::pair<int, int>;

  static Cell plain_cell(const Load& load);
  static Cell round_cell(const Load& load, int drafts);
  [[nodiscard]] bool is_fresh(const Samples& samples) const;
  void add_sample(Samples& samples, double value, std::size_t most) const;
  [[nodiscard]] std::optional<double> plain_seconds(const Load& load) const;
  /// In plain steps. Empty if so many are too far beyond what has been timed.
  [[nodiscard]] std::optional<double> cost(const Load& load, int drafts, bool is_least) const;

  int most_drafts_;
  int most_tokens_;
  bool adaptive_;
  std::int64_t steps_ = 0;
  std::array<Acceptance, kDraftKinds> acceptance_;
  std::map<Cell, Samples> plain_;  ///< In seconds.
  std::map<Cell, Samples> costs_;  ///< In plain steps.
};

}  // namespace fulmen::engine

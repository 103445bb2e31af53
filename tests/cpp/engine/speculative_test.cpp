#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "engine/speculative/ngram.h"
#include "engine/speculative/policy.h"

namespace fulmen::engine {
namespace {

using Ids = std::vector<std::int32_t>;

/// The drafts, wherever the text is cut into a prompt and a completion.
Ids drafts_for(const Ids& text, int least, int most) {
  std::optional<Ids> drafts;
  for (std::size_t cut = 1; cut < text.size(); ++cut) {
    Sequence sequence;
    sequence.prompt = Tokens(text).first(cut);
    sequence.generated.assign(text.begin() + static_cast<std::ptrdiff_t>(cut), text.end());
    const NgramMatch match = find_ngram(sequence, least, most);
    const Ids own = match.length == 0 ? Ids{} : continuation(sequence, match.next, 3);
    EXPECT_EQ(own, drafts.value_or(own)) << "cut at " << cut;
    drafts = own;
  }
  return *drafts;
}

TEST(Ngram, TakesTheLongestMatchAndThenTheLatest) {
  const Ids text{1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 0, 1, 2, 3};
  EXPECT_EQ(drafts_for(text, 2, 8), (Ids{4, 5, 6}));
  EXPECT_EQ(drafts_for(text, 1, 2), (Ids{7, 8, 0}));
  EXPECT_EQ(drafts_for(text, 4, 8), Ids{});
  EXPECT_EQ(drafts_for({5, 1, 2, 1, 2}, 2, 8), (Ids{1, 2, 1}));
  EXPECT_EQ(drafts_for({7, 7}, 1, 8), (Ids{7, 7, 7}));
}

TEST(Ngram, LeavesOutATokenThatIsStillBeingChosen) {
  const Ids prompt{1, 2, 3, 1};
  Sequence sequence;
  sequence.prompt = prompt;
  sequence.generated = {2, -1};
  EXPECT_EQ(find_ngram(sequence, 2, 8).next, 2);
}

/// A machine on which a step takes `step(tokens)`, and each draft of a round `pass` more.
struct World {
  int sequences;
  std::function<double(int)> step;
  double pass;
  DraftPolicy policy{7, 256, true};
  std::mt19937 random{1};

  /// Over that of plain decoding. A shape's first two runs are slow, and all times are noisy.
  double speedup(double acceptance, int steps) {
    const Load load{sequences, std::int64_t{sequences} * 1000};
    double tokens = 0;
    double seconds = 0;
    for (int i = 0; i < steps; ++i) {
      const DraftPlan plan = policy.choose(load, {sequences});
      const int drafted = plan.drafts == 0 ? 0 : plan.sequences[0];
      EXPECT_LE(sequences + drafted * plan.drafts, 256);
      tokens += sequences;
      for (int sequence = 0; sequence < drafted; ++sequence) {
        int accepted = 0;
        while (accepted < plan.drafts && std::bernoulli_distribution(acceptance)(random))
          ++accepted;
        policy.count(0, plan.drafts, accepted);
        tokens += accepted;
      }
      const double taken = step(sequences + drafted * plan.drafts) + pass * plan.drafts;
      seconds += taken;
      const double noise = std::uniform_real_distribution(0.98, 1.02)(random);
      policy.time(load, drafted * plan.drafts, taken * noise * (runs[plan.drafts]++ < 2 ? 3 : 1));
    }
    return tokens / seconds / (sequences / step(sequences));
  }

  /// With the best fixed number of drafts.
  [[nodiscard]] double best_speedup(double acceptance) const {
    double best = 1;
    double tokens = 1;
    for (int drafts = 1; drafts <= 7 && sequences * (1 + drafts) <= 256; ++drafts) {
      tokens = 1 + tokens * acceptance;
      best = std::max(best,
                      tokens * step(sequences) / (step(sequences * (1 + drafts)) + pass * drafts));
    }
    return best;
  }

  std::array<int, 8> runs{};
};

double gpu_step(int tokens) { return 1 + tokens / 400.0; }
double cpu_step(int tokens) { return 1 + tokens / 4.0; }

TEST(DraftPolicy, NeverLosesAndNearlyFindsTheBestNumber) {
  for (const auto step : {gpu_step, cpu_step}) {
    for (const int sequences : {1, 4, 32, 200}) {
      for (const double pass : {0.0, 0.05, 0.4}) {
        for (const double acceptance : {0.0, 0.3, 0.6, 0.9}) {
          SCOPED_TRACE(testing::Message()
                       << sequences << " sequences, " << step(100) << " for 100 tokens, pass "
                       << pass << ", acceptance " << acceptance);
          World world{sequences, step, pass};
          const double speedup = world.speedup(acceptance, 4000);
          EXPECT_GT(speedup, 0.97);
          EXPECT_GT(speedup, 0.9 * world.best_speedup(acceptance));
        }
      }
    }
  }
}

TEST(DraftPolicy, FollowsAChangeOfAcceptance) {
  World world{1, gpu_step, 0.1};
  EXPECT_GT(world.speedup(0, 256), 0.95);
  EXPECT_GT(world.speedup(0.9, 400), 2);
  EXPECT_GT(world.speedup(0, 2000), 0.95);
}

TEST(DraftPolicy, DraftsUnderALoadThatKeepsChanging) {
  World world{1, gpu_step, 0.05};
  double least = 9;
  for (int turn = 0; turn < 90; ++turn) {
    world.sequences = 1 + turn % 3;
    const double speedup = world.speedup(1, 3);
    if (turn > 30) least = std::min(least, speedup);
  }
  EXPECT_GT(least, 3);
}

TEST(DraftPolicy, LeavesOutTheKindsThatFail) {
  DraftPolicy policy(4, 256, true);
  const Load load{8, 8000};
  DraftPlan plan;
  for (int step = 0; step < 60; ++step) {
    plan = policy.choose(load, {4, 0, 0, 4});
    for (int i = 0; i < plan.sequences[0]; ++i) policy.count(0, plan.drafts, 0);
    for (int i = 0; i < plan.sequences[3]; ++i) policy.count(3, plan.drafts, plan.drafts);
    const int drafts = plan.drafts * (plan.sequences[0] + plan.sequences[3]);
    policy.time(load, drafts, 1 + drafts / 32.0);
  }
  EXPECT_EQ(plan.drafts, 4);
  EXPECT_EQ(plan.sequences, (KindCounts{0, 0, 0, 4}));
}

}  // namespace
}  // namespace fulmen::engine

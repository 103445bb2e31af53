// Random traffic over a cache whose slots hold a digest of the salt, the table and the tokens up to
// their own.
#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>
#include <set>

#include "engine/scheduler.h"

namespace fulmen::engine {
namespace {

class Simulation {
 public:
  explicit Simulation(unsigned seed)
      : random_(seed),
        options_{random_layout(), from(1, 24), from(1, 5), seed % 4 != 0,
                 seed % 5 < 2 ? from(1, 9) : 0},
        limits_{.max_sequences = from(1, 6), .max_tokens = from(1, 24)},
        has_priorities_(seed % 3 == 0),
        cache_(options_),
        scheduler_(cache_, limits_),
        slots_(options_.pages * options_.layout.tables() * options_.page_size),
        states_(options_.state_slots) {}

  void run() {
    for (int step = 0; step < 150 || !jobs_.empty(); ++step) {
      if (step < 150 && from(0, 4) == 0) arrive();
      if (!jobs_.empty() && from(0, 30) == 0) {
        const auto job = std::next(jobs_.begin(), from(0, static_cast<int>(jobs_.size()) - 1));
        if (from(0, 1) == 0) cache_.discard(*job);
        finish(job);
      }
      ASSERT_NO_FATAL_FAILURE(take_step());
    }
    EXPECT_EQ(cache_.held_pages() + cache_.held_states(), 0);
    EXPECT_EQ(scheduler_.running(), 0);
  }

  [[nodiscard]] std::int64_t preemptions() const { return scheduler_.preemptions(); }
  [[nodiscard]] int reused() const { return reused_; }

 private:
  struct Job : Sequence {
    std::vector<std::int32_t> own_prompt;
    int last_length = 0;
  };

  int from(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }

  CacheLayout random_layout() {
    std::vector<std::optional<int>> windows(from(1, 4));
    for (std::optional<int>& window : windows) {
      if (from(0, 2) > 0) window = from(1, 12);
    }
    return plan_cache(windows, 1000);
  }

  void arrive() {
    const std::int64_t capacity =
        cache_capacity(options_.layout, options_.pages, options_.page_size);
    Job& job = jobs_.emplace_back();
    job.last_length = from(1, static_cast<int>(std::min<std::int64_t>(capacity, 90)));
    job.own_prompt.resize(from(1, job.last_length));
    for (std::int32_t& token : job.own_prompt) token = from(0, 9) == 0;  // So that prefixes recur.
    job.prompt = job.own_prompt;
    job.salt = from(0, 4) == 0 ? "other" : "";
    job.priority = has_priorities_ ? from(-1, 1) : 0;
    job.arrival = ++arrivals_;
    job.first_wanted = from(0, 4) == 0 ? 0 : job.size() - 1;
    scheduler_.add(job);
  }

  void finish(std::list<Job>::iterator job) {
    reused_ += std::max(job->reused, 0);
    scheduler_.remove(*job);
    jobs_.erase(job);
  }

  /// Writes the chunk's own slots, or checks every slot that it reads.
  void visit(const Chunk& chunk, bool write) {
    const int page_size = options_.page_size;
    for (int table = 0; table < options_.layout.tables(); ++table) {
      const std::span pages = chunk.pages(table);
      ASSERT_GE(std::ssize(pages) * page_size, chunk.end);
      std::uint64_t digest = 1 + table + 10 * chunk.sequence->salt.size();
      for (int p = 0; p < chunk.end; ++p) {
        digest = digest * 1000003 + chunk.sequence->token(p) + 1;
        if (chunk.begin - p >= (write ? 1 : options_.layout.windows[table])) continue;
        std::uint64_t& slot = slots_.at(pages[p / page_size] * page_size + p % page_size);
        if (write) slot = digest;
        ASSERT_EQ(slot, digest) << "position " << p;
      }
    }
  }

  void advance_states(const std::vector<Chunk>& step) {
    for (const Chunk& chunk : step) {
      for (const Chunk& other : step) {
        ASSERT_TRUE(&other == &chunk || (chunk.final_slot() != other.initial_slot() &&
                                         chunk.final_slot() != other.final_slot()));
      }
      const auto digest = [&](int end) {
        std::uint64_t sum = 1 + chunk.sequence->salt.size();
        for (int p = 0; p < end; ++p) sum = sum * 1000003 + chunk.sequence->token(p) + 1;
        return sum;
      };
      ASSERT_EQ(chunk.initial_slot() == kNoPage, chunk.begin == 0);
      ASSERT_TRUE(chunk.begin == 0 || states_.at(chunk.initial_slot()) == digest(chunk.begin));
      states_.at(chunk.final_slot()) = digest(chunk.end);
    }
  }

  void take_step() {
    const std::vector<Chunk> step = scheduler_.schedule();
    ASSERT_EQ(step.empty(), jobs_.empty());
    if (step.empty()) return;
    ASSERT_EQ(step.front().sequence, &*std::ranges::min_element(jobs_, {}, &Job::priority))
        << "the oldest of the most urgent must advance";
    ASSERT_LE(scheduler_.running(), limits_.max_sequences);
    ASSERT_TRUE(has_priorities_ || std::ssize(step) == scheduler_.running())
        << "every running sequence must advance";

    std::set<int> held{kNoPage};
    for (const Job& job : jobs_) {
      for (const auto& table : job.allocation.tables) {
        held.insert(table.pages.begin(), table.pages.end());
      }
    }
    ASSERT_EQ(std::ssize(held) - 1, cache_.held_pages());

    int tokens = 0;
    for (const Chunk& chunk : step) {
      ASSERT_LT(chunk.begin, chunk.end);
      ASSERT_LE(chunk.begin, chunk.sequence->first_wanted) << "wanted logits were skipped";
      tokens += chunk.end - chunk.begin;
      ASSERT_NO_FATAL_FAILURE(visit(chunk, true));
    }
    ASSERT_LE(tokens, limits_.max_tokens);
    for (const Chunk& chunk : step) ASSERT_NO_FATAL_FAILURE(visit(chunk, false));
    if (!states_.empty()) {
      ASSERT_NO_FATAL_FAILURE(advance_states(step));
    }
    for (const Chunk& chunk : step) record(chunk);
  }

  void record(const Chunk& chunk) {
    const auto job = std::ranges::find_if(jobs_, [&](Job& j) { return &j == chunk.sequence; });
    job->first_wanted = std::max(job->first_wanted, chunk.end);
    if (chunk.end == job->last_length) {
      finish(job);
    } else if (chunk.end == job->size()) {
      job->generated.push_back(from(0, 9) == 0);
    }
  }

  std::mt19937 random_;
  CacheOptions options_;
  SchedulerOptions limits_;
  bool has_priorities_;
  KvCache cache_;
  Scheduler scheduler_;
  std::vector<std::uint64_t> slots_, states_;
  std::list<Job> jobs_;
  std::uint64_t arrivals_ = 0;
  int reused_ = 0;
};

TEST(Scheduler, RandomTrafficReadsTheRightPagesLeaksNoneAndStarvesNobody) {
  std::int64_t preemptions = 0;
  std::int64_t reused = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    Simulation simulation(seed);
    ASSERT_NO_FATAL_FAILURE(simulation.run()) << "seed " << seed;
    preemptions += simulation.preemptions();
    reused += simulation.reused();
  }
  EXPECT_GT(preemptions, 1000);
  EXPECT_GT(reused, 10000);
}

}  // namespace
}  // namespace fulmen::engine

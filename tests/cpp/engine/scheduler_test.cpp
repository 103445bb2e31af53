#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <list>
#include <numeric>
#include <random>
#include <set>

#include "cpp/ops/host_tensor.h"

namespace fulmen::engine {
namespace {

using testing::ElementsAre;

Sequence counting(int first, int length) {
  Sequence sequence;
  sequence.tokens.resize(length);
  std::iota(sequence.tokens.begin(), sequence.tokens.end(), first);
  sequence.first_wanted = length - 1;
  return sequence;
}

void append(Sequence& sequence, int token) {
  sequence.first_wanted = static_cast<int>(sequence.tokens.size());
  sequence.tokens.push_back(token);
}

auto is_chunk(Sequence& sequence, int begin, int end) {
  return testing::FieldsAre(&sequence, begin, end);
}

TEST(Scheduler, ALongPromptIsChunkedBesideDecodes) {
  Scheduler scheduler({.pages = 20, .page_size = 4, .max_sequences = 4, .max_tokens = 8});
  Sequence a = counting(0, 3);
  Sequence b = counting(100, 14);
  scheduler.add(a);
  scheduler.add(b);
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(a, 0, 3), is_chunk(b, 0, 5)));
  append(a, 7);
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(a, 3, 4), is_chunk(b, 5, 12)));
  append(a, 7);
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(a, 4, 5), is_chunk(b, 12, 14)));
}

TEST(Scheduler, EqualPromptsShareAllButTheirLastPageAtOnce) {
  Scheduler scheduler({.pages = 4, .page_size = 4, .max_sequences = 4, .max_tokens = 64});
  Sequence a = counting(0, 12);
  Sequence b = counting(0, 12);
  scheduler.add(a);
  scheduler.add(b);
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(a, 0, 12), is_chunk(b, 8, 12)));
  EXPECT_EQ(b.reused, 8);
  EXPECT_EQ(scheduler.pool().held(), 4);
}

TEST(Scheduler, APrefixIsEvictedFromItsEnd) {
  Scheduler scheduler({.pages = 3, .page_size = 4, .max_sequences = 1, .max_tokens = 64});
  std::vector sequences{counting(0, 12), counting(50, 8), counting(0, 12)};
  for (Sequence& sequence : sequences) scheduler.add(sequence);
  for (Sequence& sequence : sequences) {
    scheduler.schedule();
    scheduler.remove(sequence);
  }
  EXPECT_EQ(sequences[2].reused, 4);
}

TEST(Scheduler, TheYoungestIsPreemptedAndComesBackFirst) {
  Scheduler scheduler({.pages = 2, .page_size = 4, .max_sequences = 2, .max_tokens = 64});
  Sequence a = counting(0, 4);
  Sequence b = counting(10, 4);
  Sequence c = counting(20, 1);
  for (Sequence* sequence : {&a, &b, &c}) scheduler.add(*sequence);
  scheduler.schedule();
  append(a, 7);
  append(b, 7);
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(a, 4, 5)));
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(a);
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(b, 0, 5)));
}

TEST(Scheduler, APageThatEndsInAStandInIsSharedOnlyOnceItsTokenIsKnown) {
  Scheduler scheduler({.pages = 9, .page_size = 4, .max_sequences = 4, .max_tokens = 64});
  std::vector sequences{counting(0, 3), counting(0, 5)};
  Sequence& first = sequences[0];
  scheduler.add(first);
  scheduler.schedule();
  append(first, -1);
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(first, 3, 4)));
  EXPECT_EQ(first.published, 0);
  EXPECT_THAT(scheduler.schedule(), ElementsAre());
  first.tokens.back() = 3;
  append(first, -1);
  scheduler.add(sequences[1]);
  EXPECT_THAT(scheduler.schedule(),
              ElementsAre(is_chunk(first, 4, 5), is_chunk(sequences[1], 4, 5)));
}

TEST(Scheduler, ASequenceThatIsPreemptedDuringItsLastStepGetsNoEmptyChunk) {
  Scheduler scheduler({.pages = 2, .page_size = 4, .max_sequences = 2, .max_tokens = 64});
  Sequence older = counting(0, 4);
  Sequence twin = counting(0, 4);
  scheduler.add(older);
  scheduler.add(twin);
  scheduler.schedule();
  append(older, -1);
  twin.first_wanted = 4;
  EXPECT_THAT(scheduler.schedule(), ElementsAre(is_chunk(older, 4, 5)));
}

TEST(Scheduler, WhatCanNeverFitIsRefused) {
  Scheduler scheduler({.pages = 2, .page_size = 4, .max_sequences = 2, .max_tokens = 64});
  Sequence sequence = counting(0, 9);
  EXPECT_THAT([&] { scheduler.add(sequence); },
              ops_test::fails_with(Error::Kind::kValue, "needs 9 tokens in the key/value cache"));
  EXPECT_THAT(scheduler.schedule(), ElementsAre());
}

TEST(PagePool, UsedPagesAreTakenBeforeNewOnes) {
  PagePool pool(1000);
  pool.release(pool.take());
  EXPECT_EQ(pool.take(), 0);
  EXPECT_EQ(pool.take(), 1);
}

/// Random traffic over a cache whose slots hold a digest of the tokens up to their own.
class Simulation {
 public:
  explicit Simulation(unsigned seed)
      : random_(seed),
        options_{.pages = from(1, 24),
                 .page_size = from(1, 5),
                 .max_sequences = from(1, 6),
                 .max_tokens = from(1, 24),
                 .prefix_caching = seed % 4 != 0},
        scheduler_(options_),
        cache_(scheduler_.capacity()) {}

  void run() {
    for (int step = 0; step < 150 || !jobs_.empty(); ++step) {
      if (step < 150 && from(0, 3) == 0) arrive();
      if (!jobs_.empty() && from(0, 30) == 0) finish(std::next(jobs_.begin(), from(0, size() - 1)));
      ASSERT_NO_FATAL_FAILURE(take_step());
    }
    EXPECT_EQ(scheduler_.pool().held(), 0);
    EXPECT_EQ(scheduler_.running() + scheduler_.waiting(), 0);
  }

  [[nodiscard]] std::int64_t preemptions() const { return scheduler_.preemptions(); }
  [[nodiscard]] int reused() const { return reused_; }

 private:
  struct Job : Sequence {
    int last_length = 0;
  };

  int from(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }
  [[nodiscard]] int size() const { return static_cast<int>(jobs_.size()); }

  void arrive() {
    Job& job = jobs_.emplace_back();
    job.last_length = from(1, static_cast<int>(scheduler_.capacity()));
    job.tokens.resize(from(1, job.last_length));
    for (std::int32_t& token : job.tokens) token = from(0, 9) == 0;  // So that prefixes recur.
    job.first_wanted = from(0, 4) == 0 ? 0 : static_cast<int>(job.tokens.size()) - 1;
    scheduler_.add(job);
  }

  void finish(std::list<Job>::iterator job) {
    reused_ += std::max(job->reused, 0);
    scheduler_.remove(*job);
    jobs_.erase(job);
  }

  /// Writes the chunk's own slots, or checks every slot that it reads.
  void visit(const Chunk& chunk, bool write) {
    const Sequence& sequence = *chunk.sequence;
    std::uint64_t digest = 1;
    for (int p = 0; p < chunk.end; ++p) {
      digest = digest * 1000003 + sequence.tokens[p] + 1;
      const int page_size = options_.page_size;
      std::uint64_t& slot = cache_.at(sequence.pages.at(p / page_size) * page_size + p % page_size);
      if (!write) {
        ASSERT_EQ(slot, digest) << "position " << p;
      } else if (p >= chunk.begin) {
        slot = digest;
      }
    }
  }

  void take_step() {
    const std::vector<Chunk> step = scheduler_.schedule();
    ASSERT_EQ(step.empty(), jobs_.empty());
    if (step.empty()) return;
    ASSERT_EQ(step.front().sequence, &jobs_.front()) << "the oldest sequence must advance";
    ASSERT_LE(std::ssize(step), options_.max_sequences);
    ASSERT_EQ(std::ssize(step), scheduler_.running()) << "every running sequence must advance";

    std::set<int> held;
    for (const Job& job : jobs_) held.insert(job.pages.begin(), job.pages.end());
    ASSERT_EQ(std::ssize(held), scheduler_.pool().held());

    int tokens = 0;
    for (const Chunk& chunk : step) {
      ASSERT_LT(chunk.begin, chunk.end);
      ASSERT_LE(chunk.begin, chunk.sequence->first_wanted) << "wanted logits were skipped";
      tokens += chunk.end - chunk.begin;
      visit(chunk, true);
    }
    ASSERT_LE(tokens, options_.max_tokens);
    for (const Chunk& chunk : step) ASSERT_NO_FATAL_FAILURE(visit(chunk, false));
    for (const Chunk& chunk : step) record(chunk);
  }

  void record(const Chunk& chunk) {
    const auto job = std::ranges::find_if(jobs_, [&](Job& j) { return &j == chunk.sequence; });
    job->first_wanted = std::max(job->first_wanted, chunk.end);
    if (chunk.end == job->last_length) {
      finish(job);
    } else if (chunk.end == std::ssize(job->tokens)) {
      append(*job, from(0, 9) == 0);
    }
  }

  std::mt19937 random_;
  SchedulerOptions options_;
  Scheduler scheduler_;
  std::vector<std::uint64_t> cache_;
  std::list<Job> jobs_;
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

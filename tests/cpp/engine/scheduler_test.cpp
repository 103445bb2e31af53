#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <deque>
#include <numeric>
#include <tuple>

#include "engine/runner/model_memory.h"

namespace fulmen::engine {
namespace {

using testing::ElementsAre;

/// A scheduler with its cache, and the sequences that it is given.
struct Rig {
  explicit Rig(int pages, SchedulerOptions options = {4, 64},
               std::vector<int> windows = {kNoWindow}, int state_slots = 0)
      : cache({{.places = {}, .windows = std::move(windows)}, pages, 4, true, state_slots}),
        scheduler(cache, options) {}

  /// Adds a sequence whose tokens count up from `first`.
  Sequence& add(int first, int length, int priority = 0, std::string_view salt = "") {
    Sequence& sequence = sequences.emplace_back();
    sequence.generated.resize(length);
    std::iota(sequence.generated.begin(), sequence.generated.end(), first);
    sequence.first_wanted = length - 1;
    sequence.salt = salt;
    sequence.priority = priority;
    sequence.arrival = sequences.size();
    scheduler.add(sequence);
    return sequence;
  }

  std::vector<Chunk> step() { return scheduler.schedule(); }

  /// Computes a sequence alone, and says how much of it was found in the cache.
  int reused_by(int first, int length, std::string_view salt = "") {
    Sequence& sequence = add(first, length, 0, salt);
    while (!step().empty()) continue;
    scheduler.remove(sequence);
    return sequence.reused;
  }

  KvCache cache;
  Scheduler scheduler;
  std::deque<Sequence> sequences;
};

void append(Sequence& sequence, int token) {
  sequence.first_wanted = sequence.size();
  sequence.generated.push_back(token);
}

auto is_chunk(Sequence& sequence, int begin, int end) {
  return testing::FieldsAre(&sequence, begin, end, testing::_);
}

TEST(Scheduler, ALongPromptIsChunkedBesideDecodesWhateverItsPriority) {
  Rig rig(20, {.max_sequences = 4, .max_tokens = 8});
  Sequence& a = rig.add(0, 3);
  Sequence& b = rig.add(100, 14);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 0, 3), is_chunk(b, 0, 5)));
  append(a, 7);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 3, 4), is_chunk(b, 5, 12)));
  append(a, 7);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 4, 5), is_chunk(b, 12, 14)));
  append(a, 7);
  append(b, 7);
  Sequence& urgent = rig.add(200, 14, -1);
  EXPECT_THAT(rig.step(),
              ElementsAre(is_chunk(urgent, 0, 6), is_chunk(a, 5, 6), is_chunk(b, 14, 15)));
}

TEST(Scheduler, StepsAreLargerWhileNoOneDecodes) {
  Rig rig(20, {.max_sequences = 4, .max_tokens = 12, .max_tokens_beside_decodes = 4});
  Sequence& a = rig.add(0, 15);
  Sequence& b = rig.add(100, 30);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 0, 12)));
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 12, 15), is_chunk(b, 0, 9)));
  append(a, 7);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 15, 16), is_chunk(b, 9, 12)));
  rig.scheduler.remove(a);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(b, 12, 24)));
}

TEST(Scheduler, TheYoungestIsPreemptedAndComesBackFirst) {
  Rig rig(2, {.max_sequences = 2, .max_tokens = 64});
  Sequence& a = rig.add(0, 4);
  Sequence& b = rig.add(10, 4);
  rig.add(20, 1);
  rig.step();
  append(a, 7);
  append(b, 7);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 4, 5)));
  EXPECT_EQ(rig.scheduler.preemptions(), 1);
  rig.scheduler.remove(a);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(b, 0, 5)));
}

TEST(Scheduler, AnUrgentSequenceTakesThePlaceOrThePagesOfTheLeastUrgent) {
  for (const auto& [pages, places] : {std::pair(2, 4), std::pair(9, 2)}) {
    Rig rig(pages, {.max_sequences = places, .max_tokens = 64});
    Sequence& least = rig.add(0, 1, 2);
    rig.step();
    append(least, 7);
    Sequence& usual = rig.add(10, 1, 1);
    rig.step();
    append(least, 7);
    append(usual, 7);
    rig.add(20, 1, 2);
    Sequence& urgent = rig.add(30, 1, 0);
    EXPECT_THAT(rig.step(), ElementsAre(is_chunk(urgent, 0, 1), is_chunk(usual, 1, 2)));
    rig.scheduler.remove(urgent);
    EXPECT_THAT(rig.step(), ElementsAre(is_chunk(least, 0, 3)));
    EXPECT_EQ(rig.scheduler.preemptions(), 1);
  }
}

TEST(Scheduler, APausedSequenceHoldsUpNoOther) {
  Rig rig(9);
  Sequence& running = rig.add(0, 1);
  rig.step();
  append(running, 7);
  Sequence& waiting = rig.add(10, 1);
  Sequence& other = rig.add(20, 1);
  running.is_paused = waiting.is_paused = true;
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(other, 0, 1)));
  running.is_paused = waiting.is_paused = false;
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(running, 1, 2), is_chunk(waiting, 0, 1)));
}

TEST(Scheduler, ASequenceThatIsPreemptedDuringItsLastStepGetsNoEmptyChunk) {
  Rig rig(2);
  Sequence& older = rig.add(0, 4);
  Sequence& twin = rig.add(0, 4);
  rig.step();
  append(older, -1);
  twin.first_wanted = 4;
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(older, 4, 5)));
}

TEST(KvCache, EqualPromptsShareAllButTheirLastPageAtOnce) {
  Rig rig(4);
  Sequence& a = rig.add(0, 12);
  Sequence& b = rig.add(0, 12);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 0, 12), is_chunk(b, 8, 12)));
  EXPECT_EQ(b.reused, 8);
  EXPECT_EQ(rig.cache.held_pages(), 4);
}

TEST(KvCache, APrefixIsEvictedFromItsEnd) {
  Rig rig(3);
  rig.reused_by(0, 12);
  rig.reused_by(50, 8);
  EXPECT_EQ(rig.reused_by(0, 12), 4);
}

TEST(KvCache, OnlyEqualSaltsShareAndAResetForgetsAll) {
  Rig rig(99);
  EXPECT_EQ(rig.reused_by(0, 9, "a"), 0);
  EXPECT_EQ(rig.reused_by(0, 9, "b"), 0);
  EXPECT_EQ(rig.reused_by(0, 9), 0);
  EXPECT_EQ(rig.reused_by(0, 9, "a"), 8);
  Sequence& running = rig.add(0, 13);
  rig.step();
  rig.cache.forget_prefixes();
  rig.scheduler.remove(running);
  EXPECT_EQ(rig.reused_by(0, 13), 0);
  EXPECT_EQ(rig.reused_by(0, 13), 12);
}

TEST(KvCache, APageThatEndsInAStandInIsSharedOnlyOnceItsTokenIsKnown) {
  Rig rig(9);
  Sequence& first = rig.add(0, 3);
  rig.step();
  append(first, -1);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(first, 3, 4)));
  EXPECT_EQ(rig.cache.tree().size(), 1U) << "only the root";
  EXPECT_THAT(rig.step(), ElementsAre());
  first.generated.back() = 3;
  append(first, -1);
  Sequence& second = rig.add(0, 5);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(first, 4, 5), is_chunk(second, 4, 5)));
}

TEST(KvCache, AFailedSequenceWithdrawsWhatItFilledAndNothingElse) {
  Rig rig(99, {.max_sequences = 4, .max_tokens = 8}, {4});
  rig.reused_by(0, 9);
  Sequence& failing = rig.add(0, 40);
  while (!rig.step().empty()) continue;
  rig.cache.discard(failing);
  rig.scheduler.remove(failing);
  EXPECT_EQ(rig.cache.tree().size(), 3U);
  EXPECT_EQ(rig.reused_by(0, 40), 8);
}

TEST(KvCache, AHitNeedsOnlyThePagesInTheWindow) {
  Rig rig(4, {.max_sequences = 4, .max_tokens = 64}, {6});
  EXPECT_EQ(rig.reused_by(0, 1000), 0);
  EXPECT_EQ(rig.reused_by(0, 1003), 1000);
  EXPECT_EQ(rig.reused_by(0, 500), 0);
  EXPECT_LE(rig.cache.tree().size(), 1U + 500 / 4);
}

TEST(StateCache, EqualPromptsWaitOneStepForASnapshot) {
  Rig rig(99, {4, 64}, {kNoWindow}, 9);
  Sequence& a = rig.add(0, 11);
  Sequence& b = rig.add(0, 11);
  EXPECT_THAT(rig.step(), ElementsAre(is_chunk(a, 0, 8)));
  const std::vector<Chunk> step = rig.step();
  ASSERT_THAT(step, ElementsAre(is_chunk(a, 8, 11), is_chunk(b, 8, 11)));
  EXPECT_EQ(step[0].initial_slot(), step[1].initial_slot());
  EXPECT_EQ(rig.cache.held_states(), 3);
}

TEST(StateCache, ALongStartThatWaitingPromptsShareIsComputedOnce) {
  for (const auto& [common, salt, reused] :
       {std::tuple{302, "", 300}, {302, "another", 0}, {40, "", 0}}) {
    Rig rig(999, {4, 2000}, {kNoWindow}, 9);
    rig.add(0, 400);
    Sequence& second = rig.add(0, 400, 0, salt);
    second.generated[common] = 1000;
    while (!rig.step().empty()) continue;
    EXPECT_EQ(second.reused, reused);
  }
}

TEST(StateCache, SnapshotsStayAfterThePromptAfterTheReplyAndWherePromptsPart) {
  Rig rig(99, {4, 64}, {kNoWindow}, 4);
  Sequence& turn = rig.add(0, 14);
  for (int token = 14; token < 100; ++token) {
    while (!rig.step().empty()) continue;
    append(turn, token);
  }
  rig.scheduler.remove(turn);
  EXPECT_EQ(rig.reused_by(0, 99), 96);
  EXPECT_EQ(rig.reused_by(0, 15), 12);
  for (const int expected : {12, 40}) {
    Sequence& other = rig.add(0, 50);
    other.generated[41] = 1000 + expected;
    while (!rig.step().empty()) continue;
    EXPECT_EQ(other.reused, expected);
    rig.scheduler.remove(other);
  }
}

TEST(CacheLayout, LayersShareFewTablesAndWasteLittle) {
  const auto plan = [](int layers, int period, int window, int context = 131072) {
    std::vector<std::optional<int>> windows(layers, window);
    for (int layer = period - 1; layer < layers; layer += period) windows[layer].reset();
    return plan_cache(windows, context);
  };
  EXPECT_THAT(plan(32, 1, 0).windows, ElementsAre(kNoWindow));
  EXPECT_THAT(plan(32, 99, 4096).windows, ElementsAre(4096));
  EXPECT_THAT(plan(24, 2, 128).windows, ElementsAre(kNoWindow, 128));
  EXPECT_THAT(plan(24, 2, 128, 128).windows, ElementsAre(kNoWindow));
  EXPECT_THAT(plan(48, 6, 1024).windows, ElementsAre(kNoWindow, 1024, 1024, 1024, 1024, 1024));
  EXPECT_EQ(plan(62, 6, 1024).slots, 10);
  EXPECT_LE(plan(64, 64, 1024).tables(), kMaxTables);
  EXPECT_THAT(plan(4, 2, 128).places,
              ElementsAre(testing::FieldsAre(1, 0), testing::FieldsAre(0, 0),
                          testing::FieldsAre(1, 1), testing::FieldsAre(0, 1)));

  EXPECT_EQ(cache_capacity(plan(24, 1, 0), 1000, 16), 16000);
  EXPECT_EQ(cache_capacity(plan(24, 2, 128), 1000, 16), (2000 - 9) * 16);
  EXPECT_EQ(cache_capacity(plan(24, 2, 128), 8, 16), 128);
  EXPECT_EQ(cache_capacity(plan(24, 99, 128), 9, 16), kNoWindow);
}

TEST(CacheLayout, NarrowGlobalLayersKeepNoOtherLayersKeys) {
  MemoryPlan gemma4;  // 31B.
  gemma4.cache_dtype = DType::kBFloat16;
  gemma4.page_size = 16;
  gemma4.caches.assign(60, {16, 256, 256, 1024});
  for (int layer = 5; layer < 60; layer += 6) gemma4.caches[layer] = {4, 512, 512};
  const CacheLayout layout = plan_cache(gemma4.windows(), 262144);
  const auto capacity = [&](double gibibytes) {
    const auto page = static_cast<double>(gemma4.page_bytes(layout));
    return cache_capacity(layout, static_cast<int>(gibibytes * (1 << 30) / page), 16);
  };
  // Its global layers take 2.5 GiB at this length, and its windows 0.78.
  EXPECT_GE(capacity(3.31), 32768);
  EXPECT_LT(capacity(3.28), 32768);
}

TEST(PagePool, UsedPagesAreTakenBeforeNewOnes) {
  PrefixTree tree;
  PagePool pool(1000, tree);
  pool.release(pool.take(1, 0));
  EXPECT_EQ(pool.take(1, 0), 0);
  EXPECT_EQ(pool.take(1, 0), 1);
}

}  // namespace
}  // namespace fulmen::engine

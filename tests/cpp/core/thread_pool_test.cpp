#include "core/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <latch>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>
#include <vector>

namespace fulmen {
namespace {

std::int64_t sum_below(std::int64_t count, int threads) {
  std::atomic<std::int64_t> sum = 0;
  parallel_for(count, threads, [&](std::int64_t i) { sum += i; });
  return sum;
}

/// Returns only if `threads` tasks run at the same time.
void meet(int threads) {
  std::latch all(threads);
  parallel_for(threads, threads, [&](std::int64_t) { all.arrive_and_wait(); });
}

TEST(ThreadPool, RunsEachIndexOnce) {
  for (const int count : {0, 1, 3, 1000}) {
    std::vector<int> runs(count);
    parallel_for(count, 4, [&](std::int64_t i) { ++runs[i]; });
    EXPECT_EQ(runs, std::vector<int>(count, 1));
  }
}

TEST(ThreadPool, UsesNoMoreThreadsThanAsked) {
  meet(6);
  for (const int threads : {1, 2}) {
    std::mutex mutex;
    std::set<std::thread::id> seen{std::this_thread::get_id()};
    parallel_for(200, threads, [&](std::int64_t) {
      const std::scoped_lock lock(mutex);
      seen.insert(std::this_thread::get_id());
    });
    EXPECT_LE(std::ssize(seen), threads);
  }
}

TEST(ThreadPool, TasksMayWaitForEarlierOnes) {
  std::vector<std::atomic<int>> done(50);
  parallel_for(50, 4, [&](std::int64_t i) {
    if (i > 0) done[i - 1].wait(0);
    done[i] = 1;
    done[i].notify_one();
  });
  EXPECT_EQ(done.back(), 1);
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  std::latch all(3);
  const auto fail = [&](std::int64_t) {
    all.arrive_and_wait();
    throw std::range_error("on every thread");
  };
  EXPECT_THROW(parallel_for(1000, 3, fail), std::range_error);
  meet(3);
}

TEST(ThreadPool, ServesConcurrentAndNestedCallers) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int round = 0; round < 50; ++round) {
        parallel_for(4, 3, [](std::int64_t) { EXPECT_EQ(sum_below(100, 3), 4950); });
      }
    });
  }
}

TEST(ThreadPool, WorksInTheChildOfAFork) {
  meet(3);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);
    meet(3);
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace fulmen

#include "core/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace fulmen::detail {
namespace {

/// One call of parallel_for. It lives on the caller's stack.
struct Job {
  TaskFunction function = nullptr;
  const void* context = nullptr;
  std::int64_t count = 0;
  int seats = 0;    ///< Workers that may still join; guarded by the pool's mutex.
  int workers = 0;  ///< Workers inside `drain`; guarded by the pool's mutex.
  std::atomic<std::int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;

  void drain() noexcept {
    try {
      for (std::int64_t i = next++; i < count; i = next++) function(context, i);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

/// A caller works on its own job, so the job ends even if no worker is free to join it.
class Pool {
 public:
  void run(Job& job) {
    const int seats = job.seats;
    std::unique_lock lock(mutex_);
    grow_to(seats);
    open_jobs_.push_back(&job);
    lock.unlock();
    for (int i = 0; i < seats; ++i) job_opened_.notify_one();

    job.drain();

    lock.lock();
    std::erase(open_jobs_, &job);
    job_left_.wait(lock, [&] { return job.workers == 0; });
  }

 private:
  void grow_to(int size) {
    try {
      for (; size_ < size; ++size_) std::thread([this] { work(); }).detach();
    } catch (const std::system_error&) {
      return;  // The system allows no more threads; those that exist share the work.
    }
  }

  [[noreturn]] void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_opened_.wait(lock, [this] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      ++job.workers;
      if (--job.seats == 0) std::erase(open_jobs_, &job);
      lock.unlock();
      job.drain();
      lock.lock();
      std::erase(open_jobs_, &job);
      if (--job.workers == 0) job_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable job_left_;
  std::vector<Job*> open_jobs_;
  int size_ = 0;
};

/// The pool is never destroyed, so that calls during exit are safe. The child of a fork has none of
/// its threads and perhaps a locked mutex, so it forgets the pool and makes its own. No lock guards
/// the creation, as a fork could copy that while it is held.
Pool& pool() {
  static constinit std::atomic<Pool*> current = nullptr;
  Pool* existing = current.load();
  if (existing != nullptr) return *existing;
  pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
  auto fresh = std::make_unique<Pool>();
  return current.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void run_on_pool(std::int64_t count, int threads, TaskFunction function, const void* context) {
  const int seats = static_cast<int>(std::min<std::int64_t>(threads, count)) - 1;
  Job job{.function = function, .context = context, .count = count, .seats = seats};
  pool().run(job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace fulmen::detail

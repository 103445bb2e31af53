// The process's worker threads. They start on first use and sleep between calls.
#pragma once

#include <cstdint>

namespace fulmen {

namespace detail {
using TaskFunction = void (*)(const void* context, std::int64_t index);
void run_on_pool(std::int64_t count, int threads, TaskFunction function, const void* context);
}  // namespace detail

/// Calls `task(i)` for each i in [0, count) on at most `threads` threads, the caller's among them.
///
/// Indices are taken in rising order and a taken index always runs, so a task may wait for an
/// earlier one. Once a task throws, no more are taken; the first exception is rethrown here after
/// the running tasks end. Calls may be concurrent, nested, or made in the child of a fork.
template <typename Task>
void parallel_for(std::int64_t count, int threads, const Task& task) {
  if (threads <= 1 || count <= 1) {
    for (std::int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const auto call = [](const void* context, std::int64_t i) {
    (*static_cast<const Task*>(context))(i);
  };
  detail::run_on_pool(count, threads, call, &task);
}

}  // namespace fulmen

// Where the engine's operations run, in order. A GPU does them later, and the CPU at once.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "fulmen/tensor.h"

namespace fulmen::runtime {

/// This class is the CPU's queue. One thread uses a queue at a time.
class Queue {
 public:
  static constexpr int kMarks = 8;
  using Work = std::function<void()>;
  using WorkKey = std::vector<std::int64_t>;

  explicit Queue(int threads) { context_.threads = threads; }
  virtual ~Queue() = default;
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  /// What to give the operations.
  [[nodiscard]] const Context& context() const { return context_; }

  /// Calls `work`, or replays what it queued before: equal keys promise the same operations on the
  /// same memory.
  virtual void repeat(const WorkKey& /*key*/, const Work& work) { work(); }
  /// Records `work` for `repeat`, to stay until `reset`, and runs none of it.
  virtual void prepare(const WorkKey& /*key*/, const Work& /*work*/) {}

  /// Drops what `repeat` has recorded, and frees the scratch memory. No work may be queued.
  virtual void reset() {}

  /// Sets a mark behind all that is queued, and waits until the work before it is done.
  virtual void set_mark(int /*mark*/) {}
  virtual void wait_for(int /*mark*/) {}

  /// Waits for all work. Call it before freeing memory that the work may use.
  virtual void drain() noexcept {}

 protected:
  Context context_;
};

std::unique_ptr<Queue> open_queue(Device device, int threads);

}  // namespace fulmen::runtime

// Streams, events and graphs that the library owns. Their device must be current for every call,
// the destructors included. Free of CUDA's headers.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

namespace fulmen::kernels::cuda {

using Handle = std::unique_ptr<void, void (*)(void*)>;

/// It doesn't wait for the default stream.
class Stream {
 public:
  Stream();

  [[nodiscard]] void* get() const { return handle_.get(); }
  /// Waits for all its work. A fault is left for the next call to report.
  void drain() const noexcept;

 private:
  Handle handle_;
};

class Event {
 public:
  Event();

  void record(const Stream& stream) const;
  /// Waits for the work that was queued before the last `record`.
  void wait() const;

 private:
  Handle handle_;
};

class Graph {
 public:
  /// Records what `work` queues on the stream, and runs none of it. Gives nothing if that fails, as
  /// it does when another thread waits for the whole device meanwhile.
  static std::optional<Graph> capture(const Stream& stream, const std::function<void()>& work);

  void launch(const Stream& stream) const;

 private:
  explicit Graph(Handle handle) : handle_(std::move(handle)) {}

  Handle handle_;
};

}  // namespace fulmen::kernels::cuda

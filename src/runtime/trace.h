// Named spans of a thread's time, for Nsight Systems and Nsight Compute.
#pragma once

namespace fulmen::runtime {

/// An NVTX range that lasts as long as the object. It costs a call unless a profiler is attached.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  ~TraceRange();
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

}  // namespace fulmen::runtime

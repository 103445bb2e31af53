// What a thread sets up before it runs a task: memory for tiles, and the floating-point mode.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/simd/isa.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fulmen::kernels::cpu {

/// Hands out the calling thread's buffers, which are kept from task to task so that a small call
/// allocates nothing. They hold whatever the last task left. A thread has one Scratch at a time.
class Scratch {
 public:
  /// Rows start an odd number of cache lines apart, so that a column spreads over all cache sets.
  Tile tile(int rows, int columns) {
    const std::int64_t stride = std::int64_t{ceil_div(columns, kMaxLanes) | 1} * kMaxLanes;
    return {array<float>(rows * stride), stride};
  }

  /// Starts at a cache line. T must be trivially copyable.
  template <typename T>
  T* array(std::int64_t count) {
    if (used_ == buffers_.size()) buffers_.emplace_back();
    Buffer& buffer = buffers_[used_++];
    std::size_t size = static_cast<std::size_t>(count) * sizeof(T) + kCacheLine;
    if (buffer.size() < size) buffer = Buffer(size);
    void* start = buffer.data();
    return static_cast<T*>(std::align(kCacheLine, 0, start, size));
  }

 private:
  using Buffer = std::vector<std::byte>;

  static std::vector<Buffer>& thread_buffers() {
    thread_local std::vector<Buffer> buffers;
    return buffers;
  }

  std::vector<Buffer>& buffers_ = thread_buffers();
  std::size_t used_ = 0;
};

/// While it lives, results too small for a normal float become 0. Peaked softmax rows make many,
/// and each can cost an x86 core over a hundred cycles. It also fixes the rest of the mode, so that
/// a task gives the same bits on whichever thread it runs.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace fulmen::kernels::cpu

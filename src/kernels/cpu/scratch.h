// What a thread sets up before it runs a task: memory for tiles, and the floating-point mode.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/isa.h"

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
    return {floats(rows * stride), stride};
  }

  float* floats(std::int64_t count) {
    if (used_ == buffers_.size()) buffers_.emplace_back();
    std::vector<float>& buffer = buffers_[used_++];
    const auto size = static_cast<std::size_t>(count + kMaxLanes);
    if (buffer.size() < size) buffer = std::vector<float>(size);
    void* start = buffer.data();
    std::size_t bytes = size * sizeof(float);
    return static_cast<float*>(std::align(kMaxLanes * sizeof(float), 0, start, bytes));
  }

 private:
  static std::vector<std::vector<float>>& thread_buffers() {
    thread_local std::vector<std::vector<float>> buffers;
    return buffers;
  }

  std::vector<std::vector<float>>& buffers_ = thread_buffers();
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

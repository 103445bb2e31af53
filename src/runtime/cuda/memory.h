// Memory that outlives a call, on the current device or pinned for it. Free of CUDA's headers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Both give zeros, or null if there is not enough memory.
void* allocate_on_device(std::size_t bytes);
void* allocate_pinned(std::size_t bytes);

void free_on_device(void* memory) noexcept;
void free_pinned(void* memory) noexcept;

struct MemoryInfo {
  std::int64_t free = 0;
  std::int64_t total = 0;
  bool unified = false;  ///< Whether it is the host's memory too, as on a DGX Spark or a Jetson.

  /// The driver leaves cached files out of unified memory's `free`, though they make way.
  [[nodiscard]] std::int64_t usable(std::int64_t host_available) const {
    return unified ? std::clamp(host_available, free, total) : free;
  }
};
MemoryInfo memory_info();

/// Rows of bytes, `pitch` bytes apart.
struct PitchedRows {
  void* data;
  std::size_t pitch;
};

/// Copies between the host and the device. Host memory that is not pinned is done with on return.
void transfer(PitchedRows from, PitchedRows to, std::size_t rows, std::size_t row_bytes,
              const Launch& launch);

}  // namespace fulmen::kernels::cuda

// Memory that is allocated, freed and read in a stream's order. Free of CUDA's headers.
#pragma once

#include <cstddef>

#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// Aligned to 256 bytes. Neither this nor `release` waits, and both can be captured in a graph.
void* allocate(std::size_t bytes, const Launch& launch);
void release(void* memory, const Launch& launch) noexcept;

/// Whether the stream is being captured in a graph, when nothing may wait for it.
bool is_capturing(const Launch& launch);

/// Waits for all the stream's work.
void copy_to_host(void* host, const void* device, std::size_t bytes, const Launch& launch);

}  // namespace fulmen::kernels::cuda

// Copies of 16 bytes from global to shared memory, which finish at once before Ampere; prefetches.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/fragment_layout.h"
#include "kernels/cuda/device/numeric.cuh"

namespace fulmen::kernels::cuda {

FULMEN_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

FULMEN_DEVICE void store_chunk(std::uint32_t target, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

/// Starts a copy of 16 bytes, or of zeros if the source is absent.
FULMEN_DEVICE void copy_chunk(std::uint32_t target, const void* source, bool present) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(target),
      "l"(source), "r"(int{present})
      : "memory");
#else
  store_chunk(target, present ? *static_cast<const uint4*>(source) : uint4{});
#endif
}

/// The same for a chunk of which only the first `bytes` matter. With none, nothing is written.
FULMEN_DEVICE void copy_chunk_start(std::uint32_t target, const void* source, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred p; setp.gt.s32 p, %2, 0;"
      "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(target),
      "l"(source), "r"(min(bytes, 16))
      : "memory");
#else
  if (bytes >= 16) return copy_chunk(target, source, true);
#pragma unroll 1
  for (int i = 0; i < bytes; ++i) {
    const int byte = static_cast<const char*>(source)[i];
    asm volatile("st.shared.b8 [%0], %1;" ::"r"(target + i), "r"(byte) : "memory");
  }
#endif
}

/// The same, with zeros for all the rest. `bytes` is from 0 to 16.
FULMEN_DEVICE void copy_chunk_padded(std::uint32_t target, const void* source, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
#else
  uint4 words{};
  if (bytes > 0) words = *static_cast<const uint4*>(source);
  store_chunk(target, {words.x & low_bits(8 * bytes), words.y & low_bits(8 * bytes - 32),
                       words.z & low_bits(8 * bytes - 64), words.w & low_bits(8 * bytes - 96)});
#endif
}

/// Closes this thread's group of chunks.
FULMEN_DEVICE void commit_chunks() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until all but kPending of this thread's groups of chunks have landed.
template <int kPending>
FULMEN_DEVICE void wait_chunks() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

/// Waits until all of this thread's chunks have landed.
FULMEN_DEVICE void wait_for_all_chunks() {
  commit_chunks();
  wait_chunks<0>();
}

/// Asks L2 for the memory at an address. That is safe while the kernel before may still write it,
/// as every write goes through L2 too.
FULMEN_DEVICE void prefetch_at(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// The same for a run of chunks.
FULMEN_DEVICE void prefetch_bytes(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
  for (int i = 0; i < bytes; i += 64) prefetch_at(static_cast<const char*>(start) + i);
#endif
}

/// Or the compiler hoists every chunk's address out of the kernel's loops, and spills them.
FULMEN_DEVICE unsigned fresh_lane() {
  unsigned thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread % 32;
}

}  // namespace fulmen::kernels::cuda

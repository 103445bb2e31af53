// Clusters of blocks, for kernels that are built for every GPU. Before Hopper a cluster is one
// block.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/async_copy.cuh"

namespace fulmen::kernels::cuda {

/// Waits for all threads of the cluster. It orders no memory, which would mean waiting for stores.
FULMEN_DEVICE void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
#endif
}

/// Waits for all threads of the cluster, and shows them each other's shared memory.
FULMEN_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  __syncthreads();
#endif
}

/// Reads 16 bytes at this address's twin in block `rank` of the cluster, or gives zeros.
FULMEN_DEVICE uint4 load_from_block(const void* own, int rank, bool condition) {
  uint4 words{};
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred p; .reg .b32 twin; setp.ne.b32 p, %6, 0; mapa.shared::cluster.u32 twin, %4, %5;"
      "  @p ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [twin]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "r"(shared_address(own)), "r"(rank), "r"(int{condition})
      : "memory");
#else
  if (condition) words = *static_cast<const uint4*>(own);
#endif
  return words;
}

}  // namespace fulmen::kernels::cuda

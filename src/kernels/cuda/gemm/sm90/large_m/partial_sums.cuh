// How a helper's warp hands its accumulator to the same warp of the tile's owner (split_k.h).
#pragma once

#include <cstdint>

#include "kernels/cuda/device/fragment.cuh"

namespace fulmen::kernels::sm90 {

/// Nothing clears the workspace, as that would take a launch of its own. A flag is up when it holds
/// `ready`, 64 random bits that are in memory only from `publish` until `add_to` wipes them.
struct PartialSums {
  uint4* sums;  ///< [slot, warp, register / 4, lane]
  std::uint64_t* flags;
  std::uint64_t ready;

  /// `index` counts the warps of all slots.
  template <int kColumns, typename Value>
  FULMEN_DEVICE void publish(int index, const cuda::Accumulator<kColumns, Value>& tile) const {
    uint4* target = place_of<kColumns>(index);
#pragma unroll
    for (int i = 0; i < tile.kSize; i += 4) {
      const Value four[] = {tile[i], tile[i + 1], tile[i + 2], tile[i + 3]};
      uint4 words;
      memcpy(&words, four, sizeof words);
      __stcg(target + 8 * i, words);
    }
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; @p st.release.gpu.global.b64 [%0], %1; }" ::"l"(
            flags + index),
        "l"(ready), "r"(cuda::lane_index())
        : "memory");
  }

  template <int kColumns, typename Value>
  FULMEN_DEVICE void add_to(int index, cuda::Accumulator<kColumns, Value>& tile) const {
    asm volatile(
        "{ .reg .pred p; .reg .b64 flag;\n"
        "RETRY: ld.acquire.gpu.global.b64 flag, [%0]; setp.ne.b64 p, flag, %1; @p bra RETRY; }" ::
            "l"(flags + index),
        "l"(ready)
        : "memory");
    __syncwarp();
    const uint4* source = place_of<kColumns>(index);
#pragma unroll
    for (int i = 0; i < tile.kSize; i += 4) {
      // Registers can't hold more loads in flight.
      if (i == 64 && tile.kSize == 128) __threadfence_block();
      const uint4 words = __ldcg(source + 8 * i);
      Value four[4];
      memcpy(four, &words, sizeof words);
#pragma unroll
      for (int j = 0; j < 4; ++j) tile[i + j] += four[j];
    }
    if (cuda::lane_index() == 0) flags[index] = 0;
  }

 private:
  template <int kColumns>
  FULMEN_DEVICE uint4* place_of(int index) const {
    return sums + index * (16 * kColumns / 4) + cuda::lane_index();
  }
};

}  // namespace fulmen::kernels::sm90

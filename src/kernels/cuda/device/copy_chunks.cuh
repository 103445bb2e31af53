// How the copy, merge and append kernels move memory.
//
// A team of 1 to 32 neighbouring lanes takes one head's vector, and each lane a chunk of eight
// elements of it. A whole, dense and aligned chunk moves in 16-byte accesses, and any other element
// by element. Layout and dtype are branches, whose cost memory hides. In a decode step nothing
// does, so its kernels have a second build, with kWhole, for when every chunk is such a one or
// empty.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda::chunks {

inline constexpr int kSize = 8;
inline constexpr int kThreads = 256;
static_assert(kMaxHeadDim <= 32 * kSize, "a team is at most one warp");

/// The chunk that a lane holds.
struct Place {
  int batch, row, head;
  int first;           ///< Its first element along the head dim.
  int count;           ///< Its elements inside the head dim: 0 to kSize.
  int team_size;       ///< A power of two.
  unsigned team_mask;  ///< The team's lanes in the warp.
};

/// A chunk as memory holds it; 16-bit dtypes fill the first four words. Loading is apart from
/// converting so that a lane can have several loads in flight.
struct Bits {
  std::uint32_t word[kSize];
};

struct Values {
  float at[kSize];
};

/// log2 of the lanes in a team.
FULMEN_HOST_DEVICE int team_shift(int head_dim) {
  return (head_dim > kSize) + (head_dim > 2 * kSize) + (head_dim > 4 * kSize) +
         (head_dim > 8 * kSize) + (head_dim > 16 * kSize);
}

FULMEN_HOST_DEVICE std::int64_t lane_count(const HeadShape& shape) {
  return (std::int64_t{shape.batch} * shape.rows * shape.heads) << team_shift(shape.head_dim);
}

/// Calls `visit(place)` for this thread's chunks. All lanes of a team make the same calls.
template <typename Visit>
__device__ __forceinline__ void for_each(const HeadShape& shape, Visit visit) {
  const int shift = team_shift(shape.head_dim);
  const int thread = static_cast<int>(threadIdx.x);
  Place place{};
  place.team_size = 1 << shift;
  const int member = thread & (place.team_size - 1);
  place.team_mask = (0xffffffffU >> (32 - place.team_size)) << (thread % 32 - member);
  place.first = member * kSize;
  place.count = clamped(shape.head_dim - place.first, 0, int{kSize});

  const std::int64_t lanes = lane_count(shape);
  const std::int64_t step = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t lane = std::int64_t{blockIdx.x} * kThreads + thread; lane < lanes;
       lane += step) {
    const std::int64_t vector = lane >> shift;
    const std::int64_t token = vector / shape.heads;
    place.head = static_cast<int>(vector - token * shape.heads);
    place.batch = static_cast<int>(token / shape.rows);
    place.row = static_cast<int>(token - std::int64_t{place.batch} * shape.rows);
    visit(place);
  }
}

/// The blocks of a kernel that goes through `threads` items, in steps of its grid.
inline int blocks_for(std::int64_t threads) {
  constexpr std::int64_t kMaxBlocks = 1 << 20;
  return static_cast<int>(min(ceil_div<std::int64_t>(threads, kThreads), kMaxBlocks));
}

/// Launches such a kernel, to start when the one before has ended.
template <typename Params>
void launch_threads(void (*kernel)(Params), const Params& params, std::int64_t threads,
                    const Launch& launch, const char* what) {
  cudaLaunchConfig_t config{};
  config.gridDim.x = blocks_for(threads);
  config.gridDim.y = config.gridDim.z = 1;
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaLaunchKernelEx(&config, kernel, params), what);
}

/// Launches a kernel that calls for_each with `shape`.
template <typename Params>
void launch_over(void (*kernel)(Params), const Params& params, const HeadShape& shape,
                 const Launch& launch, const char* what) {
  launch_threads(kernel, params, lane_count(shape), launch, what);
}

template <typename Element>
__device__ __forceinline__ Element* start_of(const HeadTensor& tensor, const Place& place) {
  return tensor.at<Element>(place.batch, place.row, place.head) + place.first * tensor.dim_stride;
}

template <bool kWhole>
__device__ __forceinline__ bool moves_whole(const void* start, const HeadTensor& tensor,
                                            const Place& place) {
  if (kWhole) return place.count > 0;
  return place.count == kSize && tensor.dim_stride == 1 &&
         reinterpret_cast<std::uintptr_t>(start) % sizeof(uint4) == 0;
}

/// Element is the unsigned integer of the dtype's size.
template <typename Element, bool kWhole = false>
__device__ __forceinline__ Bits load_as(const HeadTensor& tensor, const Place& place) {
  constexpr int kPerWord = 4 / sizeof(Element);
  const Element* start = start_of<Element>(tensor, place);
  Bits bits{};
  if (moves_whole<kWhole>(start, tensor, place)) {
#pragma unroll
    for (int w = 0; w < kSize / kPerWord; w += 4) {
      const uint4 words = reinterpret_cast<const uint4*>(start)[w / 4];
      bits.word[w] = words.x;
      bits.word[w + 1] = words.y;
      bits.word[w + 2] = words.z;
      bits.word[w + 3] = words.w;
    }
  } else if (!kWhole) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const std::uint32_t element = i < place.count ? start[i * tensor.dim_stride] : 0;
      bits.word[i / kPerWord] |= element << (i % kPerWord * 16);
    }
  }
  return bits;
}

template <typename Element, bool kWhole = false>
__device__ __forceinline__ void store_as(const HeadTensor& tensor, const Place& place,
                                         const Bits& bits) {
  constexpr int kPerWord = 4 / sizeof(Element);
  Element* start = start_of<Element>(tensor, place);
  if (moves_whole<kWhole>(start, tensor, place)) {
#pragma unroll
    for (int w = 0; w < kSize / kPerWord; w += 4) {
      reinterpret_cast<uint4*>(start)[w / 4] =
          make_uint4(bits.word[w], bits.word[w + 1], bits.word[w + 2], bits.word[w + 3]);
    }
  } else if (!kWhole) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const std::uint32_t element = bits.word[i / kPerWord] >> (i % kPerWord * 16);
      if (i < place.count) start[i * tensor.dim_stride] = static_cast<Element>(element);
    }
  }
}

/// Elements past the head dim read as zero.
template <bool kWhole = false>
__device__ __forceinline__ Bits load(const HeadTensor& tensor, const Place& place) {
  return tensor.dtype == DType::kFloat32 ? load_as<std::uint32_t, kWhole>(tensor, place)
                                         : load_as<std::uint16_t, kWhole>(tensor, place);
}

__device__ __forceinline__ Values to_float(const Bits& bits, DType dtype) {
  Values values;
  if (dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values.at[i] = __uint_as_float(bits.word[i]);
  } else if (dtype == DType::kBFloat16) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values.at[i] = __uint_as_float(bits.word[i / 2] >> (i % 2 * 16) << 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const auto half = static_cast<std::uint16_t>(bits.word[i / 2] >> (i % 2 * 16));
      values.at[i] = __half2float(__ushort_as_half(half));
    }
  }
  return values;
}

/// Rounds to the tensor's dtype, and writes `place.count` elements.
template <bool kWhole = false>
__device__ __forceinline__ void store(const HeadTensor& tensor, const Place& place,
                                      const Values& values) {
  Bits bits{};
  if (tensor.dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) bits.word[i] = __float_as_uint(values.at[i]);
    store_as<std::uint32_t, kWhole>(tensor, place, bits);
    return;
  }
#pragma unroll
  for (int w = 0; w < kSize / 2; ++w) {
    const float2 pair = make_float2(values.at[2 * w], values.at[2 * w + 1]);
    if (tensor.dtype == DType::kBFloat16) {
      const __nv_bfloat162_raw rounded = __float22bfloat162_rn(pair);
      bits.word[w] = rounded.x | std::uint32_t{rounded.y} << 16;
    } else {
      const __half2_raw rounded = __float22half2_rn(pair);
      bits.word[w] = rounded.x | std::uint32_t{rounded.y} << 16;
    }
  }
  store_as<std::uint16_t, kWhole>(tensor, place, bits);
}

}  // namespace fulmen::kernels::cuda::chunks

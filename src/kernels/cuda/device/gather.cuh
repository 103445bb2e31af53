// Copies rows that lie anywhere in global memory to shared memory, 16 bytes for each lane at a
// time.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/device/async_copy.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/params/attention.h"

namespace fulmen::kernels::cuda {

/// A tensor whose head vectors are gathered.
struct RowSource {
  HeadTensor tensor;
  int element_bytes;
  int row_bytes;
  bool chunked;

  RowSource(const HeadTensor& source, const HeadShape& shape)
      : tensor(source),
        element_bytes(size_of(source.dtype)),
        row_bytes(shape.head_dim * element_bytes),
        chunked(has_whole_chunks(source, shape)) {}

  FULMEN_DEVICE const char* at(int batch, int row, int head) const {
    return static_cast<const char*>(tensor.data) + tensor.offset(batch, row, head) * element_bytes;
  }
};

/// Copies the 16 bytes of a row from byte `first` on, for any strides, with zeros from byte `end`.
FULMEN_DEVICE void copy_strided_chunk(std::uint32_t target, const RowSource& source,
                                      const char* row, int first, int end) {
  const int shift = source.element_bytes / 2;
#pragma unroll 4
  for (int i = 0; i < 16; ++i) {
    const std::int64_t element = ((first + i) >> shift) * source.tensor.dim_stride;
    const int byte =
        first + i < end ? row[(element << shift) + (i & (source.element_bytes - 1))] : 0;
    asm volatile("st.shared.b8 [%0], %1;" ::"r"(target + i), "r"(byte));
  }
  asm volatile("" ::: "memory");
}

/// The chunk that a lane moves in a step, when a warp moves rows of kChunks chunks.
template <int kChunks>
struct ChunkPlace {
  int row, chunk;

  FULMEN_DEVICE ChunkPlace(int step, unsigned lane) {
    if constexpr (32 % kChunks == 0) {
      row = step * (32 / kChunks) + lane / kChunks;
      chunk = lane % kChunks;
    } else {
      row = (step * 32 + lane) / kChunks;
      chunk = (step * 32 + lane) % kChunks;
    }
  }
};

/// The warp copies kRows rows of kChunks chunks. Lane i says where row i starts, or gives null for
/// zeros; what lies past a row's end is zeros too. target(step, place) is a chunk's shared address.
template <int kRows, int kChunks, typename Target>
FULMEN_DEVICE void gather_rows(const RowSource& source, const char* start, const Target& target) {
  constexpr int kSteps = kRows * kChunks / 32;
  static_assert(kRows <= 32 && kRows * kChunks % 32 == 0);
  const unsigned lane = fresh_lane();
  const unsigned present = __ballot_sync(kWholeWarp, start != nullptr);
  const int row_bytes = source.row_bytes;
  const auto start_of = [&](int row) {
    return reinterpret_cast<const char*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<std::uintptr_t>(start), row));
  };
  if (source.chunked) {
#pragma unroll(32 % kChunks == 0 ? 8 : 3)
    for (int step = 0; step < kSteps; ++step) {
      const ChunkPlace<kChunks> place(step, lane);
      const unsigned rows = 16 * place.chunk < row_bytes ? present : 0;
      copy_chunk(target(step, place), start_of(place.row) + 16 * place.chunk,
                 (rows >> place.row & 1) != 0);
    }
    return;
  }
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    const ChunkPlace<kChunks> place(step, lane);
    const char* row = start_of(place.row);
    copy_strided_chunk(target(step, place), source, row, 16 * place.chunk,
                       row == nullptr ? 0 : row_bytes);
  }
}

/// The same for FP8 rows, which become chunks of T. It waits for its loads.
template <typename T, int kRows, int kChunks, typename Target>
FULMEN_DEVICE void gather_dequantized(const RowSource& source, const char* start,
                                      const Target& target) {
  constexpr int kSteps = kRows * kChunks / 32;
  const unsigned lane = fresh_lane();
  uint2 bytes[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const ChunkPlace<kChunks> place(step, lane);
    const auto* row = reinterpret_cast<const std::uint8_t*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<std::uintptr_t>(start), place.row));
    const int first = 8 * place.chunk;
    const int count = row == nullptr ? 0 : min(source.row_bytes - first, 8);
    if (source.chunked) {
      if (count > 0) bytes[step] = *reinterpret_cast<const uint2*>(row + first);
      continue;
    }
#pragma unroll 1
    for (int i = count - 1; i >= 0; --i) {
      bytes[step] = {bytes[step].x << 8 | row[(first + i) * source.tensor.dim_stride],
                     bytes[step].y << 8 | bytes[step].x >> 24};
    }
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint2 low = dequantize_fp8<T>(bytes[step].x), high = dequantize_fp8<T>(bytes[step].y);
    store_chunk(target(step, ChunkPlace<kChunks>(step, lane)), {low.x, low.y, high.x, high.y});
  }
}

/// Gathers 16-bit rows into a tile, from row `first` on.
template <int kRows, typename Tile>
FULMEN_DEVICE void gather_into(Tile& tile, int first, const RowSource& source, const char* start) {
  gather_rows<kRows, Tile::kColumns / 8>(source, start, [&](int, auto place) {
    return tile.address() + Tile::offset(first + place.row, 8 * place.chunk);
  });
}

}  // namespace fulmen::kernels::cuda

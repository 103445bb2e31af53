// Writes an accumulator from registers to a tensor of any strides, as T or as fp32.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/fragment.cuh"
#include "kernels/params/attention.h"

namespace fulmen::kernels::cuda {

/// A result tensor, and whether it takes 8-byte stores.
struct RowSink {
  HeadTensor tensor;
  int head_dim = 0;
  bool wide = false;

  RowSink(const HeadTensor& target, int dim) : tensor(target), head_dim(dim) {
    const int run = 8 / size_of(target.dtype);
    wide = target.dim_stride == 1 && reinterpret_cast<std::uintptr_t>(target.data) % 8 == 0 &&
           (target.batch_stride | target.row_stride | target.head_stride | dim) % run == 0;
  }
};

/// Where a warp's 16 rows go. Only the first `rows` of them are written.
struct RowPlace {
  int batch;
  int row;
  int head;
  int rows;
  int column = 0;
};

// Stores under a predicate; the compiler would put a branch round each.
FULMEN_DEVICE void store_if(bool condition, void* target, std::uint32_t low, std::uint32_t high) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   int{condition}),
               "l"(target), "r"(low), "r"(high));
}

/// Casting accumulators to integers instead would put moves between wgmmas, and serialise them.
FULMEN_DEVICE void store_if(bool condition, void* target, float low, float high) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
                   int{condition}),
               "l"(target), "f"(low), "f"(high));
}

template <typename Element>
FULMEN_DEVICE void store_if(bool condition, Element* target, float value) {
  if constexpr (std::is_same_v<Element, float>) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{condition}),
        "l"(target), "f"(value));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{condition}),
        "l"(target), "r"(pack_pair<Element>(value, 0.0F)));
  }
}

/// Neighbouring lanes swap pairs, so that a quad fills a whole 32-byte sector with each store.
template <typename T, int kColumns>
FULMEN_DEVICE void store_wide(const Accumulator<kColumns>& tile, int half, T* row, int columns) {
  const int lane = lane_index();
  const bool odd = lane % 2 != 0;
  const int first = lane % 2 * 8 + (lane & 2) * 2;
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    const int i = 8 * step + 2 * half;
    const std::uint32_t left = pack_pair<T>(tile[i], tile[i + 1]);
    const std::uint32_t right = pack_pair<T>(tile[i + 4], tile[i + 5]);
    const std::uint32_t other = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
    store_if(16 * step < columns - first, row + first + 16 * step, odd ? other : left,
             odd ? right : other);
  }
}

template <int kColumns>
FULMEN_DEVICE void store_wide(const Accumulator<kColumns>& tile, int half, float* row,
                              int columns) {
  const int first = fragment_column(lane_index(), 0);
#pragma unroll
  for (int step = 0; step < kColumns / 8; ++step) {
    const int i = 4 * step + 2 * half;
    store_if(8 * step < columns - first, row + first + 8 * step, tile[i], tile[i + 1]);
  }
}

template <typename Element, int kColumns>
FULMEN_DEVICE void store_row_as(const Accumulator<kColumns>& tile, int half, const RowSink& sink,
                                const RowPlace& place) {
  const std::int64_t stride = sink.tensor.dim_stride;
  const int columns = place.rows > 0 ? sink.head_dim - place.column : 0;
  Element* target = sink.tensor.at<Element>(place.batch, place.row, place.head);
  if (sink.wide) return store_wide(tile, half, target + place.column, columns);
  const int first = fragment_column(lane_index(), 0);
  target += (place.column + first) * stride;
#pragma unroll
  for (int step = 0; step < kColumns / 8; ++step) {
    const int i = 4 * step + 2 * half;
    store_if(8 * step < columns - first, target, tile[i]);
    store_if(8 * step + 1 < columns - first, target + stride, tile[i + 1]);
    target += 8 * stride;
    // Otherwise the compiler works out every address first, and runs out of registers.
    asm volatile("" : "+l"(target));
  }
}

/// Stores one of the lane's two rows at `place`, unless that has no rows.
template <typename T, int kColumns>
FULMEN_DEVICE void store_row(const Accumulator<kColumns>& tile, int half, const RowSink& sink,
                             const RowPlace& place) {
  if (sink.tensor.dtype == DType::kFloat32) {
    store_row_as<float>(tile, half, sink, place);
  } else {
    store_row_as<T>(tile, half, sink, place);
  }
}

template <typename Element, int kColumns>
FULMEN_DEVICE void store_rows_as(const Accumulator<kColumns>& tile, const RowSink& sink,
                                 const RowPlace& place) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = fragment_row(lane_index(), half);
    store_row_as<Element>(
        tile, half, sink,
        {place.batch, place.row + row, place.head, place.rows - row, place.column});
  }
}

template <typename T, int kColumns>
FULMEN_DEVICE void store_rows(const Accumulator<kColumns>& tile, const RowSink& sink,
                              const RowPlace& place) {
  if (sink.tensor.dtype == DType::kFloat32) {
    store_rows_as<float>(tile, sink, place);
  } else {
    store_rows_as<T>(tile, sink, place);
  }
}

/// Stores the LSE of a warp's rows, if it is wanted. One lane of each quad writes its first row,
/// and another its second.
FULMEN_DEVICE void store_lse(const float (&lse)[2], const RowTensor& target,
                             const RowPlace& place) {
  const int half = lane_index() % 4;
  const int row = fragment_row(lane_index(), half);
  if (target.data != nullptr && half < 2 && row < place.rows) {
    target.at(place.batch, place.row + row, place.head) = half == 0 ? lse[0] : lse[1];
  }
}

}  // namespace fulmen::kernels::cuda

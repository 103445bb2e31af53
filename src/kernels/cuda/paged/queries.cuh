// Reads queries into the operands of tensor-core products.
#pragma once

#include "kernels/cuda/paged/call.cuh"

namespace fulmen::kernels::cuda {

/// Gives a quad's lane its two pairs of each 16 dims of a row. To meet FP8 keys those are four
/// neighbouring dims, as a word of the keys has. Rows past the tile's end repeat its last.
template <bool kFp8, int kWords>
FULMEN_DEVICE void read_query(const PagedCall& call, const WorkItem& item, int row,
                              std::uint32_t (&words)[kWords]) {
  const int lane = lane_index() % 4;
  const TokenHead place = call.place_of(item.rows, min(row, item.rows.count - 1), item.kv_head);
  const char* source = call.q.at(item.rows.batch, place.token, place.head);
#pragma unroll
  for (int step = 0; step < kWords / 2; ++step) {
    if constexpr (kFp8) {
      const uint2 four = reinterpret_cast<const uint2*>(source)[4 * step + lane];
      words[2 * step] = four.x, words[2 * step + 1] = four.y;
    } else {
      words[2 * step] = reinterpret_cast<const std::uint32_t*>(source)[8 * step + lane];
      words[2 * step + 1] = reinterpret_cast<const std::uint32_t*>(source)[8 * step + 4 + lane];
    }
  }
}

}  // namespace fulmen::kernels::cuda

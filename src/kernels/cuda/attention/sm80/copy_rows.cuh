// A block's copy of some rows of a head into a tile.
#pragma once

#include "kernels/cuda/attention/head_rows.cuh"
#include "kernels/cuda/device/sm80/shared_tile.cuh"

namespace fulmen::kernels::sm80 {

/// Starts the copy, with zeros for what lies outside the source.
template <int kThreads, typename Tile, typename T>
FULMEN_DEVICE void copy_rows(Tile& tile, const cuda::HeadRows<T>& source) {
  constexpr int kPassRows = kThreads / Tile::kPanelChunks;
  constexpr int kPanelColumns = Tile::kPanelChunks * Tile::kChunkColumns;
  const int row = static_cast<int>(threadIdx.x / Tile::kPanelChunks);
  const unsigned chunk = threadIdx.x % Tile::kPanelChunks;
  const int column = static_cast<int>(chunk) * Tile::kChunkColumns;
  const std::uint32_t start = tile.address() + Tile::offset(row, chunk);
  const T* from = source.data + row * source.stride + column;
  const auto copy_pass = [&](int first, const auto& copy) {
    if (Tile::kRows % kPassRows != 0 && first + row >= Tile::kRows) return;
#pragma unroll
    for (int panel = 0; panel < Tile::kChunks / Tile::kPanelChunks; ++panel) {
      copy(start + first * Tile::kPitch + panel * Tile::kPanelBytes, panel * kPanelColumns);
    }
    from += kPassRows * source.stride;
  };
  if (source.rows >= Tile::kRows && source.dim == Tile::kColumns) {
#pragma unroll
    for (int first = 0; first < Tile::kRows; first += kPassRows) {
      copy_pass(first,
                [&](std::uint32_t to, int skip) { cuda::copy_chunk(to, from + skip, true); });
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < Tile::kRows; first += kPassRows) {
    copy_pass(first, [&](std::uint32_t to, int skip) {
      cuda::copy_chunk_padded(to, from + skip, source.chunk_bytes(first + row, column + skip));
    });
  }
}

}  // namespace fulmen::kernels::sm80

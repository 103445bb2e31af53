// Asynchronous copies of tiles between global and shared memory. One thread issues each.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/sm90/shared_tile.cuh"
#include "kernels/cuda/device/sm90/tensor_map.h"

namespace fulmen::kernels::sm90 {

/// How soon L2 may drop what a copy touches. The values are those that createpolicy gives.
enum class Reuse : std::uint64_t {
  kNormal = 0x1000000000000000,
  kNone = 0x12f0000000000000,
  kLikely = 0x14f0000000000000,
};

FULMEN_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Loads the map's box of rows into a tile, from the tile's `row` and the map's `column` on.
/// `barrier` must expect their bytes.
template <typename Tile>
FULMEN_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, MapPlace place, Barrier& barrier,
                             Reuse reuse, int row = 0, int column = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5, %8}], [%6], %7;" ::"r"(
            tile.address() + panel * Tile::kPanelBytes + row * Tile::kRowBytes),
        "l"(&map), "r"(column + panel * Tile::kPanelColumns), "r"(place.row), "r"(place.head),
        "r"(place.batch), "r"(barrier.address()), "l"(static_cast<std::uint64_t>(reuse)),
        "n"(kMapRows)
        : "memory");
  }
}

/// Waits for the cursor's stage to be free, and loads a tile into it.
template <typename Tile, int kStages>
FULMEN_DEVICE void fill(const Cursor<kStages>& cursor, Tile (&buffers)[kStages],
                        const CUtensorMap& map, MapPlace place, Reuse reuse) {
  cursor.wait_empty();
  cursor.full().arrive_expecting(Tile::kBytes);
  load_tile(buffers[cursor.stage()], map, place, cursor.full(), reuse);
}

/// Loads half `rank` of a tile into both blocks of a cluster, whose other block loads the rest.
/// The map's box is half the tile's rows; each block's `barrier` must expect the whole tile.
template <typename Tile>
FULMEN_DEVICE void load_tile_half(Tile& tile, const CUtensorMap& map, MapPlace place, int rank,
                                  Barrier& barrier, Reuse reuse) {
  static_assert(Tile::kRows % 16 == 0);
  const int row = rank * (Tile::kRows / 2);
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %9}], [%6], %7, %8;" ::"r"(
            tile.address() + panel * Tile::kPanelBytes + row * Tile::kRowBytes),
        "l"(&map), "r"(panel * Tile::kPanelColumns), "r"(place.row + row), "r"(place.head),
        "r"(place.batch), "r"(barrier.address()), "h"(std::uint16_t{0b11}),
        "l"(static_cast<std::uint64_t>(reuse)), "n"(kMapRows)
        : "memory");
  }
}

/// Loads contiguous bytes; their count and both addresses are multiples of 16.
FULMEN_DEVICE void load_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// Closes this thread's group of stores.
FULMEN_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but kPending of this thread's groups of stores have read their shared memory.
template <int kPending = 0>
FULMEN_DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// Adds contiguous floats in shared memory to those in global memory, each atomically.
FULMEN_DEVICE void add_floats(float* target, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
  commit_stores();
}

/// Stores a tile whose rows are the map's box, from `column` on.
template <typename Tile>
FULMEN_DEVICE void store_tile(const Tile& tile, const CUtensorMap& map, MapPlace place, int column,
                              Reuse reuse) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%1, {%2, %3, %4, %5, %7}], [%0], %6;" ::"r"(tile.address() + panel * Tile::kPanelBytes),
        "l"(&map), "r"(column + panel * Tile::kPanelColumns), "r"(place.row), "r"(place.head),
        "r"(place.batch), "l"(static_cast<std::uint64_t>(reuse)), "n"(kMapRows)
        : "memory");
  }
  commit_stores();
}

}  // namespace fulmen::kernels::sm90

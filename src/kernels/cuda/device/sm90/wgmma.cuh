// Products of tiles on the tensor cores. A warpgroup computes 64 rows, 16 in each warp.
//
// `multiply` only issues a product. Its registers belong to the tensor cores from wgmma_fence
// until wgmma_wait has covered it; `hold` stops the compiler from moving their uses across.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/sm90/shared_tile.cuh"
#include "kernels/cuda/device/sm90/wgmma_instruction.cuh"

namespace fulmen::kernels::sm90 {

/// An operand in shared memory. The product sums along the tile's columns, or along its rows when
/// kTransposed.
template <typename Tile, bool kIsTransposed>
class Factor {
 public:
  using Element = typename Tile::Element;
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kColumns;

  FULMEN_DEVICE Factor(const Tile& tile, int row, int column)
      : low_(((tile.address() & 0x3ffff) + Tile::plain_offset(row, column)) / 16 +
             Tile::kDescriptorLow) {
    // Or the compiler hoists every step's descriptor out of the main loop, and spills them.
    asm volatile("" : "+r"(low_));
  }

  /// The descriptor of one instruction's terms: 16 of 16 bits, or as many bytes of another type.
  FULMEN_DEVICE std::uint64_t descriptor(int step) const {
    const int bytes =
        kTransposed ? Tile::plain_offset(16 * step, 0) : Tile::plain_offset(0, 16 * step);
    return std::uint64_t{Tile::kDescriptorHigh} << 32 | (low_ + bytes / 16);
  }

 private:
  std::uint32_t low_;
};

/// The tile's rows from `first` on, as the rows or the columns of a product: Q and K in Q K^T.
template <typename Tile>
FULMEN_DEVICE Factor<Tile, false> rows_of(const Tile& tile, int first = 0) {
  return {tile, first, 0};
}

/// The tile's columns from `first` on, likewise: V in P V.
template <typename Tile>
FULMEN_DEVICE Factor<Tile, true> columns_of(const Tile& tile, int first = 0) {
  return {tile, 0, first};
}

template <int kColumns>
FULMEN_DEVICE void hold(Accumulator<kColumns>& tile) {
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i) asm volatile("" : "+f"(tile[i])::"memory");
}

template <int kColumns>
FULMEN_DEVICE void hold(Accumulator<kColumns, int>& tile) {
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i) asm volatile("" : "+r"(tile[i])::"memory");
}

template <typename T, int kColumns>
FULMEN_DEVICE void hold(Operand<T, kColumns>& tile) {
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i) asm volatile("" : "+r"(tile.pairs[i])::"memory");
}

/// Comes before products that use these register tiles.
template <typename... Tiles>
FULMEN_DEVICE void wgmma_fence(Tiles&... tiles) {
  (hold(tiles), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Closes a group of products.
FULMEN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most kPending groups are running, and takes these register tiles back.
template <int kPending, typename... Tiles>
FULMEN_DEVICE void wgmma_wait(Tiles&... tiles) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (hold(tiles), ...);
}

enum class Sum : bool { kReplace, kAdd };

/// Comes before a loop whose first wgmma replaces `sums`. If undefined registers enter such a loop,
/// ptxas 12.8 serialises all of the kernel's wgmmas.
template <typename Sums>
FULMEN_DEVICE void define_before_loop([[maybe_unused]] Sums& sums) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  sums.clear();
#endif
}

/// result (+)= left right, with `left` in registers.
template <int kColumns, typename T, int kDepth, typename Right>
FULMEN_DEVICE void multiply(Accumulator<kColumns>& result, const Operand<T, kDepth>& left,
                            const Right& right, Sum sum) {
  static_assert(kDepth <= Right::kDepth);
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    Wgmma<kColumns>::template run<T, Right::kTransposed>(
        result.values, &left.pairs[4 * step], right.descriptor(step), step > 0 || sum == Sum::kAdd);
  }
}

/// result (+)= left right, with both in shared memory.
template <int kColumns, typename Value, typename Tile, bool kTransposed, typename Right>
FULMEN_DEVICE void multiply(Accumulator<kColumns, Value>& result,
                            const Factor<Tile, kTransposed>& left, const Right& right, Sum sum) {
  static_assert(Factor<Tile, kTransposed>::kDepth == Right::kDepth);
#pragma unroll
  for (int step = 0; step < Right::kDepth / 16; ++step) {
    Wgmma<kColumns>::template run<typename Tile::Element, kTransposed, Right::kTransposed>(
        result.values, left.descriptor(step), right.descriptor(step), step > 0 || sum == Sum::kAdd);
  }
}

}  // namespace fulmen::kernels::sm90

// Shared memory in slabs of 16 rows, of which a launch takes only as many as its sequences need.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/small/config.h"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/device/sm80/shared_tile.cuh"

namespace fulmen::kernels::small {

using cuda::Accumulator;
using cuda::Operand;

template <typename T, int kColumns>
using Slab = sm80::SharedTile<T, kSlabRows, kColumns>;

/// The vectors of one sequence, whose addresses take two instructions.
class Vectors {
 public:
  /// Its strides must be `narrow`.
  explicit Vectors(const HeadTensor& tensor)
      : data_(static_cast<char*>(tensor.data)),
        batch_bytes_(tensor.batch_stride * size_of(tensor.dtype)),
        row_bytes_(static_cast<int>(tensor.row_stride * size_of(tensor.dtype))),
        head_bytes_(static_cast<int>(tensor.head_stride * size_of(tensor.dtype))),
        is_fp32_(tensor.dtype == DType::kFloat32) {}

  FULMEN_DEVICE char* at(int batch, int row, int head) const {
    return data_ + batch * batch_bytes_ + std::int64_t{head} * head_bytes_ +
           std::int64_t{row} * row_bytes_;
  }

  /// Stores one of the lane's two rows, as T or as fp32, in the columns from `column` to `end`.
  template <typename T, int kColumns>
  FULMEN_DEVICE void store(const Accumulator<kColumns>& tile, int half, char* vector, int column,
                           int end) const {
    if (is_fp32_) {
      cuda::store_wide(tile, half, reinterpret_cast<float*>(vector) + column, end - column);
    } else {
      cuda::store_wide(tile, half, reinterpret_cast<T*>(vector) + column, end - column);
    }
  }

 private:
  char* data_;
  std::int64_t batch_bytes_;
  int row_bytes_, head_bytes_;
  bool is_fp32_;
};

/// A thread's part in the block's copies: one 16-byte chunk in each panel of some rows.
template <typename T, int kHeadDim>
struct Copier {
  using Tile = Slab<T, kHeadDim>;
  static constexpr int kLanes = Tile::kPanelChunks;  ///< That share a row.
  static constexpr int kPanels = Tile::kChunks / kLanes;

  /// Calls visit(row, the offset of its chunk from the first slab) from whole warps. Those take
  /// eight rows at a time, after which the swizzle repeats.
  template <typename Visit>
  static FULMEN_DEVICE void for_own_rows(int count, int warp, const Visit& visit) {
    const unsigned lane = cuda::fresh_lane();
#pragma unroll 1
    for (unsigned first = 8 * warp; first < count; first += blockDim.x / 4) {
      const unsigned start = first / kSlabRows * Tile::kBytes + first % kSlabRows * Tile::kPitch;
#pragma unroll
      for (unsigned pass = 0; pass < 8; pass += 32 / kLanes) {
        const unsigned row = pass + lane / kLanes;
        visit(static_cast<int>(first + row), start + Tile::offset(row, lane % kLanes));
      }
    }
  }

  /// Starts the copy of the thread's chunks of a vector, with zeros from `dim` on.
  static FULMEN_DEVICE void copy(std::uint32_t target, const char* vector, int dim, bool present) {
    const unsigned chunk = threadIdx.x % kLanes;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cuda::copy_chunk(target + panel * Tile::kPanelBytes,
                       vector + 16 * chunk + 16 * kLanes * panel,
                       present && 8 * static_cast<int>(chunk) < dim - 8 * kLanes * panel);
    }
  }

  static FULMEN_DEVICE uint4& chunk(Tile* slabs, unsigned offset, int panel) {
    return *reinterpret_cast<uint4*>(slabs->bytes + offset + panel * Tile::kPanelBytes);
  }
};

/// A step's 32 rows as the right operand of a GEMM. Where a launch has only one slab for a step,
/// that one stands for both, and the scores of the second are hidden.
template <typename Tile, bool kTransposed>
struct StepOperand {
  using Element = typename Tile::Element;
  std::uint32_t start, to_second;

  FULMEN_DEVICE StepOperand(std::uint32_t first, int slabs)
      : start(first), to_second((slabs - 1) * Tile::kBytes) {}

  FULMEN_DEVICE cuda::Fragment right(int group, int depth) const {
    const sm80::Factor<Tile, kTransposed> slab{start + (kTransposed ? depth : group) * to_second,
                                               0};
    return kTransposed ? slab.right(group, 0) : slab.right(0, depth);
  }
};

}  // namespace fulmen::kernels::small

// Describes [batch, row, head, dim] tensors to TMA.
//
// TMA reads zeros, and drops writes, outside a tensor's bounds. A packed sequence needs the same at
// its own end, or the next sequence's NaN would reach it through 0 x NaN. So a packed tensor has
// kMapRows rows that end at its start, and a batch axis that steps by single rows. Batch index e is
// then the rows that end at row e, and a sequence is the end of the one that ends with it.
//
// The map's address must be real memory even if nothing there is read, so it can't be moved back by
// those rows. A fifth axis does that instead: its index is always kMapRows, and the product with
// its stride wraps round 64 bits to minus kMapRows rows, or to 0 in a tensor that isn't packed.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <span>

#include "kernels/cuda/attention/addressable.h"
#include "kernels/params/attention.h"
#include "kernels/sequence.h"

namespace fulmen::kernels::sm90 {

using cuda::addressable;
using cuda::has_whole_chunks;
using cuda::key_shape;
using cuda::query_shape;
using cuda::stride_fits;

inline constexpr int kMapRows = 1 << 30;
inline constexpr int kMapAlignment = cuda::kChunkAlignment;
/// Times kMapRows, this wraps round to 0.
using cuda::kStrideLimit;

/// The stride of an axis of size 1 can be anything in a view, and is never used.
inline std::int64_t stride_bytes(std::int64_t stride, int size, int element_bytes = 2) {
  return size > 1 ? stride * element_bytes : kMapAlignment;
}

/// What one TMA instruction moves: a panel's columns (tile_layout.h) by some rows.
struct Box {
  int rows = 0;
  int columns = 0;
  int depth = 1;  ///< Along the third axis.
};

/// Describes any tensor of up to five axes, innermost first. The first has unit stride, and with
/// the second makes up the box. Elements of 4 bytes are rounded to TF32.
CUtensorMap encode_map(const void* data, int element_bytes, std::span<const std::int64_t> extents,
                       std::span<const std::int64_t> byte_strides, Box box);

CUtensorMap make_tensor_map(const HeadTensor& tensor, const HeadShape& shape, bool packed, Box box);

/// `dim` is the tensor's head dim, if that isn't the problem's.
inline CUtensorMap query_map(const AttentionProblem& problem, const HeadTensor& tensor, Box box,
                             int dim = 0) {
  return make_tensor_map(tensor, query_shape(problem, dim), problem.packed(), box);
}

inline CUtensorMap key_map(const AttentionProblem& problem, const HeadTensor& tensor, Box box,
                           int dim = 0) {
  return make_tensor_map(tensor, key_shape(problem, dim), problem.packed(), box);
}

/// A row of one head, in a tensor map's coordinates.
struct MapPlace {
  int row = 0;
  int head = 0;
  int batch = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE MapPlace below(int rows) const {
    return {row + rows, head, batch};
  }
};

/// The sequence's first row in a query_map. Rows before it must not be named.
FULMEN_HOST_DEVICE MapPlace query_place(const AttentionProblem& problem, const Sequence& sequence,
                                        int head) {
  if (!problem.packed()) return {0, head, sequence.batch};
  return {kMapRows - sequence.q_len, head, sequence.q_start + sequence.q_len};
}

/// The same in a key_map.
FULMEN_HOST_DEVICE MapPlace key_place(const AttentionProblem& problem, const Sequence& sequence,
                                      int kv_head) {
  if (!problem.packed()) return {0, kv_head, sequence.batch};
  return {kMapRows - sequence.k_len, kv_head, sequence.k_start + sequence.k_len};
}

}  // namespace fulmen::kernels::sm90

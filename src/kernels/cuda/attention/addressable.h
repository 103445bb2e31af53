// Which tensors the GPU can move 16 bytes at a time, and the shapes of attention's tensors.
#pragma once

#include <cstdint>

#include "kernels/params/attention.h"

namespace fulmen::kernels::cuda {

inline constexpr int kChunkAlignment = 16;
/// Strides in bytes stay below this; device/sm90/tensor_map.h has the reason.
inline constexpr std::int64_t kStrideLimit = std::int64_t{1} << 36;

inline bool stride_fits(std::int64_t bytes) {
  return bytes >= 0 && bytes < kStrideLimit && bytes % kChunkAlignment == 0;
}

/// Whether TMA and cp.async can reach the tensor: unit stride along the head dim, and an address
/// and other strides that are multiples of 16 bytes and not negative. Axes of size 1 don't count.
/// A vector may end inside a chunk, whose rest then holds anything.
inline bool addressable(const HeadTensor& tensor, const HeadShape& shape) {
  const auto fits = [&](std::int64_t stride, int size) {
    return size <= 1 || stride_fits(stride * size_of(tensor.dtype));
  };
  return reinterpret_cast<std::uintptr_t>(tensor.data) % kChunkAlignment == 0 &&
         (tensor.dim_stride == 1 || shape.head_dim == 1) &&
         fits(tensor.batch_stride, shape.batch) && fits(tensor.row_stride, shape.rows) &&
         fits(tensor.head_stride, shape.heads);
}

/// Whether every head vector is dense, and made of whole, aligned chunks of 16 bytes.
inline bool has_whole_chunks(const HeadTensor& tensor, const HeadShape& shape) {
  const auto whole = [&](std::int64_t elements) {
    return elements * size_of(tensor.dtype) % kChunkAlignment == 0;
  };
  return reinterpret_cast<std::uintptr_t>(tensor.data) % kChunkAlignment == 0 &&
         tensor.dim_stride == 1 && whole(shape.head_dim) &&
         (shape.batch <= 1 || whole(tensor.batch_stride)) &&
         (shape.rows <= 1 || whole(tensor.row_stride)) &&
         (shape.heads <= 1 || whole(tensor.head_stride));
}

/// Whether a kernel's 16-bit results can be copied out, or in, as whole chunks.
inline bool is_plain_16_bit(const HeadTensor& tensor, const HeadShape& shape) {
  return size_of(tensor.dtype) == 2 && shape.head_dim % 8 == 0 && addressable(tensor, shape);
}

/// Of q, or with the value dim, of the output.
inline HeadShape query_shape(const AttentionProblem& problem, int dim = 0) {
  return {problem.tensor_batch(), problem.q_rows, problem.heads, dim > 0 ? dim : problem.head_dim};
}

/// Of k, or with the value dim, of v.
inline HeadShape key_shape(const AttentionProblem& problem, int dim = 0) {
  return {problem.tensor_batch(), problem.k_rows, problem.kv_heads,
          dim > 0 ? dim : problem.head_dim};
}

}  // namespace fulmen::kernels::cuda

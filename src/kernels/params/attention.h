// The contract between the operations and the attention kernels of every backend.
//
// The operations have checked every shape and dtype. Values inside index lists are not checked:
// kernels read them through sequence_at (sequence.h), which keeps them in bounds.
#pragma once

#include <cstdint>

#include "fulmen/dtype.h"
#include "kernels/portable.h"

namespace fulmen::kernels {

inline constexpr int kMaxHeadDim = 256;
/// The most rows, heads or sequences in a tensor; sums of a few such counts still fit an int.
inline constexpr int kMaxExtent = 1 << 29;
/// A window bound that hides nothing. Larger bounds and offsets are reduced to fit it.
inline constexpr std::int64_t kUnbounded = std::int64_t{1} << 61;

/// [batch, row, head, dim], with strides in elements. A packed tensor has batch_stride 0.
struct HeadTensor {
  void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t dim_stride = 1;
  DType dtype = DType::kFloat32;

  [[nodiscard]] FULMEN_HOST_DEVICE std::int64_t offset(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }

  /// The first element of one head's vector; T must have the size of `dtype`.
  template <typename T>
  [[nodiscard]] FULMEN_HOST_DEVICE T* at(int batch, int row, int head) const {
    return static_cast<T*>(data) + offset(batch, row, head);
  }
};

/// One float for each query row and head, such as the LSE. Absent when `data` is null.
struct RowTensor {
  float* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;

  [[nodiscard]] FULMEN_HOST_DEVICE float& at(int batch, int row, int head) const {
    return data[batch * batch_stride + row * row_stride + head * head_stride];
  }
};

/// int32 values on the tensors' device. Absent when `data` is null.
struct IndexList {
  const std::int32_t* data = nullptr;
  std::int64_t stride = 1;

  FULMEN_HOST_DEVICE int operator[](int i) const { return data[i * stride]; }
};

/// Which queries meet which keys.
struct AttentionProblem {
  int batch = 0;   ///< Sequences; may be 0 when packed, with every row spare.
  int q_rows = 0;  ///< Sq, or all rows of q when packed.
  int k_rows = 0;  ///< Sk, or all rows of k when packed.
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float scale = 1.0F;  ///< Any finite value, zero and negative included.

  IndexList cu_seqlens_q;
  IndexList cu_seqlens_k;

  /// The position of a sequence's first query: q_offsets[b] if present, else q_offset if
  /// has_q_offset, else its Sk - Sq.
  IndexList q_offsets;
  std::int64_t q_offset = 0;
  bool has_q_offset = false;

  std::int64_t window_left = kUnbounded;
  std::int64_t window_right = kUnbounded;  ///< 0 when causal.

  [[nodiscard]] FULMEN_HOST_DEVICE bool packed() const { return cu_seqlens_q.data != nullptr; }
  /// The size of the tensors' batch axis.
  [[nodiscard]] FULMEN_HOST_DEVICE int tensor_batch() const { return packed() ? 1 : batch; }
};

/// `out` has at least one element; k may have no rows. Kernels write every row of `out` and `lse`,
/// the spare rows outside all packed sequences too (0 and -inf).
struct AttentionForwardParams {
  AttentionProblem problem;
  HeadTensor q, k, v;
  HeadTensor out;  ///< q's dtype or fp32.
  RowTensor lse;   ///< Optional.
  void* workspace = nullptr;
};

/// q or k may have no rows, but not both. Kernels write every row of the three gradients, spare
/// rows too (0). A row whose LSE is -inf gives no gradient.
struct AttentionBackwardParams {
  AttentionProblem problem;
  HeadTensor q, k, v;
  HeadTensor out, dout;  ///< q's dtype or fp32.
  RowTensor lse;
  RowTensor dlse;         ///< Optional.
  HeadTensor dq, dk, dv;  ///< q's dtype or fp32.
  bool deterministic = false;
  void* workspace = nullptr;
};

/// The extents of a HeadTensor.
struct HeadShape {
  int batch = 0;
  int rows = 0;
  int heads = 0;
  int head_dim = 0;
};

/// An attention result over some of the keys, or its gradient. Any float dtype.
struct Partial {
  HeadTensor out;
  RowTensor lse;
};

/// `merged` may alias `a` or `b`. A side whose LSE is -inf is ignored, whatever its output holds.
struct MergeParams {
  HeadShape shape;
  Partial a, b, merged;
};

struct MergeBackwardParams {
  HeadShape shape;
  Partial a, b;
  Partial dmerged;  ///< Its lse is optional.
  Partial da, db;
};

}  // namespace fulmen::kernels

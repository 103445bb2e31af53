// The layouts that attention operations share, and how kernels see them: [B, S, H, D] with an LSE
// of [B, H, S], or packed, [T, H, D] with an LSE of [H, T].
#pragma once

#include "fulmen/tensor.h"
#include "kernels/params/attention.h"
#include "kernels/params/score_mod.h"
#include "ops/checks.h"

namespace fulmen::ops {

inline bool is_packed(const TensorView& heads) { return heads.rank == 3; }

/// A packed tensor has a batch of 1.
inline kernels::HeadShape head_shape(const TensorView& heads) {
  const auto from_end = [&](int axis) { return static_cast<int>(heads.shape[heads.rank - axis]); };
  return {is_packed(heads) ? 1 : from_end(4), from_end(3), from_end(2), from_end(1)};
}

inline kernels::HeadTensor head_tensor(const TensorView& heads) {
  const auto from_end = [&](int axis) { return heads.strides[heads.rank - axis]; };
  return {.data = heads.data,
          .batch_stride = is_packed(heads) ? 0 : from_end(4),
          .row_stride = from_end(3),
          .head_stride = from_end(2),
          .dim_stride = heads.shape[heads.rank - 1] == 1 ? 1 : from_end(1),
          .dtype = heads.dtype};
}

void check_head_dim(const Checks& check, Argument heads, int most = kernels::kMaxWideHeadDim);

/// Checks that `values` has the shape of `keys` but for its head dim.
void check_values_shape(const Checks& check, Argument values, Argument keys);

/// The shape and the dtype of attention's output, under the name that errors give it.
struct OutputModel {
  OutputModel(const TensorView& q, int value_dim);
  [[nodiscard]] Argument argument() const { return {name, view}; }

  TensorView view;
  const char* name = "q";
};

/// Checks that `tensor` can be written, and has the shape of `like`, and either its dtype or fp32.
kernels::HeadTensor result_like(const Checks& check, Argument tensor, Argument like);

/// These check that `lse` is one float for each row and head of `heads`.
kernels::RowTensor input_lse(const Checks& check, Argument lse, const TensorView& heads);
kernels::RowTensor output_lse(const Checks& check, Argument lse, const TensorView& heads);

}  // namespace fulmen::ops

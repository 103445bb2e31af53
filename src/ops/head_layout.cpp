#include "ops/head_layout.h"

namespace fulmen::ops {
namespace {

kernels::RowTensor row_tensor(const Checks& check, Argument lse, const TensorView& heads) {
  check.dtype(lse, DType::kFloat32);
  const kernels::HeadShape shape = head_shape(heads);
  if (is_packed(heads)) {
    check.shape(lse, {shape.heads, shape.rows}, "which is [H, T]");
  } else {
    check.shape(lse, {shape.batch, shape.heads, shape.rows}, "which is [B, H, Sq]");
  }
  const TensorView& view = lse.view;
  return {.data = static_cast<float*>(view.data),
          .batch_stride = is_packed(heads) ? 0 : view.strides[0],
          .row_stride = view.strides[view.rank - 1],
          .head_stride = view.strides[view.rank - 2]};
}

}  // namespace

void check_head_dim(const Checks& check, Argument heads) {
  const int head_dim = head_shape(heads.view).head_dim;
  if (head_dim >= 1 && head_dim <= kernels::kMaxHeadDim) return;
  check.bad_value(heads.name, " has head dim ", head_dim, "; expected 1 to ", kernels::kMaxHeadDim);
}

kernels::HeadTensor result_like(const Checks& check, Argument tensor, Argument like) {
  check.output(tensor);
  check.same_shape(tensor, like);
  check.same_dtype_or_float32(tensor, like);
  return head_tensor(tensor.view);
}

kernels::RowTensor input_lse(const Checks& check, Argument lse, const TensorView& heads) {
  check.input(lse);
  return row_tensor(check, lse, heads);
}

kernels::RowTensor output_lse(const Checks& check, Argument lse, const TensorView& heads) {
  check.output(lse);
  return row_tensor(check, lse, heads);
}

}  // namespace fulmen::ops

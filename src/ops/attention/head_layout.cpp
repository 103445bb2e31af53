#include "ops/attention/head_layout.h"

#include <algorithm>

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

void check_head_dim(const Checks& check, Argument heads, int most) {
  const int head_dim = head_shape(heads.view).head_dim;
  if (head_dim >= 1 && head_dim <= most) return;
  check.bad_value(heads.name, " has head dim ", head_dim, "; expected 1 to ", most);
}

void check_values_shape(const Checks& check, Argument values, Argument keys) {
  const auto leading = static_cast<std::size_t>(keys.view.rank - 1);
  if (values.view.rank != keys.view.rank ||
      !std::ranges::equal(shape_of(values.view).first(leading),
                          shape_of(keys.view).first(leading))) {
    check.bad_value(values.name, " has shape ", shape_of(values.view), "; expected ",
                    shape_of(keys.view), ", the shape of ", keys.name, ", with any head dim");
  }
  check_head_dim(check, values);
}

OutputModel::OutputModel(const TensorView& q, int value_dim) : view(q) {
  if (value_dim != q.shape[q.rank - 1]) {
    view.shape[q.rank - 1] = value_dim;
    name = "q with the values' head dim";
  }
  if (q.dtype == DType::kFloat8E4M3) {
    view.dtype = DType::kBFloat16;
    name = "the output for FP8 inputs";
  }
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

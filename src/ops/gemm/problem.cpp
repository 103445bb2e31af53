#include "ops/gemm/problem.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "kernels/params/attention.h"

namespace fulmen::ops {
namespace {

using kernels::GemmParams;
using kernels::Matrix;
using kernels::OperandScale;

/// Counts from the last axis, which is 1. A missing axis has size 1.
int extent_from_end(const TensorView& view, int place) {
  return place <= view.rank ? static_cast<int>(view.shape[view.rank - place]) : 1;
}

bool has_8_bits(Argument operand) {
  return operand.view.dtype == DType::kFloat8E4M3 || operand.view.dtype == DType::kInt8;
}

/// An operand, and which of its last two axes is summed.
struct GemmOperand {
  Argument tensor;
  bool k_is_last;

  [[nodiscard]] int batch() const { return extent_from_end(tensor.view, 3); }
  [[nodiscard]] int rows() const { return extent_from_end(tensor.view, k_is_last ? 2 : 1); }
  [[nodiscard]] int k() const { return extent_from_end(tensor.view, k_is_last ? 1 : 2); }

  [[nodiscard]] Matrix matrix() const {
    Matrix result = matrix_of(tensor.view);
    if (!k_is_last) std::swap(result.row_stride, result.column_stride);
    return result;
  }
};

void check_matrix_or_batch(const Checks& check, Argument tensor, const char* layouts) {
  check.input(tensor);
  if (tensor.view.rank != 3) check.rank(tensor, 2, layouts);
}

void check_operand_dtypes(const Checks& check, Argument a, Argument b) {
  if (a.view.dtype == DType::kInt32 || (size_of(a.view.dtype) == 1 && !has_8_bits(a))) {
    check.fail(Error::Kind::kType, a.name, " has dtype ", a.view.dtype,
               "; expected float16, bfloat16, float32, float8_e4m3fn or int8");
  }
  if (has_8_bits(a)) {
    check.same_dtype(b, a);
  } else if (b.view.dtype != a.view.dtype && !has_8_bits(b)) {
    check.fail(Error::Kind::kType, b.name, " has dtype ", b.view.dtype, "; expected ", a.view.dtype,
               ", the dtype of ", a.name, ", or float8_e4m3fn or int8");
  }
}

GemmParams gemm_of(const Checks& check, const GemmOperand& a, const GemmOperand& b) {
  check_operand_dtypes(check, a.tensor, b.tensor);
  const auto refuse = [&](const auto&... expected) {
    check.bad_value(a.tensor.name, " has shape ", shape_of(a.tensor.view), " and ", b.tensor.name,
                    " has shape ", shape_of(b.tensor.view), "; expected ", expected...);
  };
  if (a.k() != b.k()) refuse("the same K, not ", a.k(), " and ", b.k());
  if (a.batch() != b.batch() && a.batch() != 1 && b.batch() != 1) {
    refuse("the same batch, or a batch of 1");
  }
  GemmParams params;
  params.batch = a.batch() == 1 ? b.batch() : a.batch();
  params.m = a.rows();
  params.n = b.rows();
  params.k = a.k();
  params.a = a.matrix();
  params.b = b.matrix();
  return params;
}

void check_takes_scale(const Checks& check, const char* name, const GemmOperand& operand) {
  if (has_8_bits(operand.tensor)) return;
  check.bad_value(name, " came with ", operand.tensor.name, " of dtype ", operand.tensor.view.dtype,
                  "; expected a scale only for float8_e4m3fn or int8");
}

OperandScale tensor_scale(const Checks& check, Argument scale, const GemmOperand& operand,
                          int batch) {
  check_takes_scale(check, scale.name, operand);
  check.input(scale);
  check.dtype(scale, DType::kFloat32);
  const GemmOperand grid{scale, operand.k_is_last && scale.view.rank > 1};
  const int row_blocks = kernels::ceil_div(operand.rows(), kernels::kScaleBlock);
  const int k_blocks = kernels::ceil_div(operand.k(), kernels::kScaleBlock);
  if (scale.view.rank > 3 || (grid.batch() != 1 && grid.batch() != batch) ||
      (grid.rows() != 1 && grid.rows() != operand.rows() && grid.rows() != row_blocks) ||
      (grid.k() != 1 && grid.k() != k_blocks)) {
    check.bad_value(scale.name, " has shape ", shape_of(scale.view), " and ", operand.tensor.name,
                    " has shape ", shape_of(operand.tensor.view), "; expected 1, ", row_blocks,
                    " or ", operand.rows(), " scales along ", operand.k_is_last ? "M" : "N",
                    ", 1 or ", k_blocks, " along K, and a batch of 1 or ", batch);
  }
  if (is_empty(scale.view)) return {};
  const Matrix strides = grid.matrix();
  return {.values = static_cast<const float*>(scale.view.data),
          .batch_stride = strides.batch_stride,
          .row_stride = grid.rows() == 1 ? 0 : strides.row_stride,
          .k_stride = grid.k() == 1 ? 0 : strides.column_stride,
          .blocked_rows = grid.rows() != 1 && grid.rows() != operand.rows()};
}

OperandScale operand_scale(const Checks& check, const char* name, const GemmScale& scale,
                           const GemmOperand& operand, int batch) {
  if (const auto* tensor = std::get_if<TensorView>(&scale)) {
    return tensor_scale(check, {name, *tensor}, operand, batch);
  }
  const float* number = std::get_if<float>(&scale);
  if (number == nullptr) return {};
  check_takes_scale(check, name, operand);
  return {.value = *number};
}

void set_bias(const Checks& check, const std::optional<TensorView>& view, const GemmOperand& b,
              GemmParams& params) {
  if (!view) return;
  const Argument bias{"bias", *view};
  check.input(bias);
  check.floating(bias);
  if (view->rank != 1 || view->shape[0] != params.n) {
    check.bad_value("bias has shape ", shape_of(*view), " and ", b.tensor.name, " has shape ",
                    shape_of(b.tensor.view), "; expected a bias of shape [", params.n, "]");
  }
  params.bias = matrix_of(*view);
}

kernels::Activation kernel_activation(const Checks& check, Activation activation) {
  switch (activation) {
    case Activation::kNone:
      return kernels::Activation::kNone;
    case Activation::kGelu:
      return kernels::Activation::kGelu;
    case Activation::kGeluTanh:
      return kernels::Activation::kGeluTanh;
    case Activation::kSilu:
      return kernels::Activation::kSilu;
    case Activation::kSwiglu:
      return kernels::Activation::kSwiglu;
    case Activation::kGeglu:
      return kernels::Activation::kGeglu;
  }
  check.bad_value("activation is ", static_cast<int>(activation), "; expected an Activation");
}

void set_result(const Checks& check, const TensorView& view, const GemmOperand& a,
                const GemmOperand& b, Activation activation, GemmParams& params) {
  params.activation = kernel_activation(check, activation);
  const bool gated = params.is_gated();
  if (gated && params.n % 2 != 0) {
    check.bad_value(b.tensor.name, " has shape ", shape_of(b.tensor.view),
                    "; expected an even N for ",
                    activation == Activation::kSwiglu ? "swiglu" : "geglu");
  }
  const Argument out{"out", view};
  check.output(out);
  if (view.dtype != DType::kInt32 || a.tensor.view.dtype != DType::kInt8) check.floating(out);
  if (a.tensor.view.rank == 3 || b.tensor.view.rank == 3) {
    check.shape(out, {params.batch, params.m, params.out_columns()},
                gated ? "[B, M, N / 2]" : "[B, M, N]");
  } else {
    check.shape(out, {params.m, params.out_columns()}, gated ? "[M, N / 2]" : "[M, N]");
  }
  for (const Argument& operand : {a.tensor, b.tensor}) {
    if (view.data == operand.view.data && !is_empty(view) && params.k > 0) {
      check.bad_value("out shares memory with ", operand.name, "; expected memory of its own");
    }
  }
  params.out = matrix_of(view);
}

void set_addend(const Checks& check, Argument c, float beta, const TensorView& out,
                GemmParams& params) {
  check.input(c);
  check.floating(c);
  Matrix addend = matrix_of(c.view);
  bool fits = c.view.rank <= out.rank;
  bool same_layout = addend.dtype == out.dtype;
  int place = 0;
  for (const auto stride : {&Matrix::column_stride, &Matrix::row_stride, &Matrix::batch_stride}) {
    const int extent = extent_from_end(c.view, ++place);
    if (extent != extent_from_end(out, place)) {
      fits &= extent == 1;
      addend.*stride = 0;
    }
    same_layout &= extent_from_end(out, place) == 1 || addend.*stride == params.out.*stride;
  }
  if (!fits) {
    check.bad_value(c.name, " has shape ", shape_of(c.view), "; expected one that broadcasts to ",
                    shape_of(out), ", the shape of the result");
  }
  if (beta == 0 || is_empty(out)) return;
  if (addend.data == out.data && !same_layout) {
    check.bad_value("out shares memory with ", c.name,
                    " in another layout; expected the same strides and dtype");
  }
  params.beta = beta;
  params.c = addend;
}

void check_exact_result(const Checks& check, const GemmParams& params) {
  if (params.out.dtype != DType::kInt32) return;
  if (params.a_scale.is_set() || params.b_scale.is_set() || params.alpha != 1 || params.beta != 0 ||
      params.bias.data != nullptr || params.activation != kernels::Activation::kNone) {
    check.fail(Error::Kind::kType,
               "out has dtype int32, which holds only the bare product; expected float16, bfloat16 "
               "or float32 with a scale, alpha, bias, activation or addend");
  }
}

}  // namespace

Matrix matrix_of(const TensorView& view) {
  const auto stride = [&](int place) {
    return place <= view.rank ? view.strides[view.rank - place] : 0;
  };
  return {view.data, extent_from_end(view, 3) == 1 ? 0 : stride(3), stride(2), stride(1),
          view.dtype};
}

GemmParams gemm_params(const Checks& check, const TensorView& a, const TensorView& b,
                       const TensorView& out, const GemmOptions& options) {
  const GemmOperand left{{"a", a}, true};
  const GemmOperand right{{"b", b}, false};
  check_matrix_or_batch(check, left.tensor, "[M, K] (or [B, M, K])");
  check_matrix_or_batch(check, right.tensor, "[K, N] (or [B, K, N])");
  GemmParams params = gemm_of(check, left, right);
  params.a_scale = operand_scale(check, "a_scale", options.a_scale, left, params.batch);
  params.b_scale = operand_scale(check, "b_scale", options.b_scale, right, params.batch);
  params.alpha = options.alpha;
  set_bias(check, options.bias, right, params);
  set_result(check, out, left, right, options.activation, params);
  if (options.c) {
    set_addend(check, {"c", *options.c}, options.beta, out, params);
  } else if (options.beta != 0) {
    check.bad_value("beta came without c; expected a beta of 0, or a c");
  }
  check_exact_result(check, params);
  params.allow_tf32 = options.allow_tf32;
  params.batch_invariant = options.batch_invariant;
  return params;
}

GemmParams linear_params(const Checks& check, Argument x, Argument weight, const TensorView& out,
                         const LinearOptions& options) {
  const GemmOperand left{x, true};
  const GemmOperand right{weight, true};
  check_matrix_or_batch(check, left.tensor, "[M, K] (or [B, M, K])");
  check.floating(left.tensor);
  GemmParams params = gemm_of(check, left, right);
  set_bias(check, options.bias, right, params);
  set_result(check, out, left, right, options.activation, params);
  if (options.residual) set_addend(check, {"residual", *options.residual}, 1, out, params);
  params.allow_tf32 = options.allow_tf32;
  params.batch_invariant = options.batch_invariant;
  return params;
}

void fold_batch_into_rows(GemmParams& params) {
  if (params.batch <= 1 || params.b.batch_stride != 0 || params.b_scale.batch_stride != 0 ||
      params.a_scale.blocked_rows || std::int64_t{params.batch} * params.m > kernels::kMaxExtent) {
    return;
  }
  const auto even = [m = params.m](const auto& rows) {
    return m == 1 || rows.batch_stride == m * rows.row_stride;
  };
  if (!even(params.a) || !even(params.a_scale) || !even(params.c) || !even(params.out)) return;
  const auto fold = [m = params.m](auto& rows) {
    if (m == 1) rows.row_stride = rows.batch_stride;
    rows.batch_stride = 0;
  };
  fold(params.a);
  fold(params.a_scale);
  fold(params.c);
  fold(params.out);
  params.m *= std::exchange(params.batch, 1);
}

}  // namespace fulmen::ops

#include "ops/gemm/checked_weight.h"

#include <bit>

#include "core/views.h"
#include "ops/gemm/problem.h"

namespace fulmen::ops {
namespace {

TensorView with_last_extent(TensorView view, std::int64_t extent) {
  view.shape[view.rank - 1] = extent;
  return view;
}

/// An integer weight's group, which shows in the shape of its block scales.
int group_of(const Checks& check, std::int64_t k, const TensorView& blocks) {
  using kernels::integers::kLeastGroup;
  const std::int64_t count = blocks.rank > 0 ? blocks.shape[blocks.rank - 1] : 0;
  if (k == 0 || k % kLeastGroup != 0) return kLeastGroup;
  const std::int64_t group = count > 0 && k % count == 0 ? k / count : 0;
  if (count != 1 && (group < kLeastGroup || !std::has_single_bit<std::uint64_t>(group))) {
    check.bad_value("block_scales has shape ", shape_of(blocks), " for K = ", k,
                    "; expected one group, or groups of a power of two from ", kLeastGroup, " on");
  }
  return static_cast<int>(group);
}

}  // namespace

CheckedWeight::CheckedWeight(const Checks& check, const char* name, const Weight& weight, int rank)
    : name_(name), elements_(weight.values) {
  check.input(elements());
  check.rank(elements(), rank, rank == 2 ? "[N, K]" : "[E, N, K]");
  values_ = matrix_of(elements_);
  if (const std::optional<WeightFormat> format = format_of(weight)) {
    format_ = kernels::traits_of(*format);
    check_format(check, weight.block_scales);
  } else if (weight.block_scales) {
    check.fail(Error::Kind::kType, "block_scales has dtype ", weight.block_scales->dtype,
               "; expected uint8 for MXFP4, float8_e4m3fn for NVFP4, or int32 for integers");
  } else if (elements_.dtype == DType::kUInt8) {
    check.fail(Error::Kind::kType, name,
               " has dtype uint8 and no block_scales; expected both, for 4 bits");
  }
  if (weight.scales) check_scales(check, *weight.scales);
  if (weight.has_square_blocks && scale_.varies_along_k()) {
    scale_.row_stride *= kernels::kScaleBlock;
    scale_.blocked_rows = true;
  }
  if (weight.order) check_order(check, *weight.order);
}

void CheckedWeight::check_format(const Checks& check,
                                 const std::optional<TensorView>& block_scales) {
  check.dtype(elements(), format_.storage);
  if (block_scales.has_value() != (format_.group > 0)) {
    check.bad_value(name_, " has the format ", format_.name, block_scales ? " and" : " and no",
                    " block_scales; expected ", block_scales ? "none" : "them");
  }
  if (!block_scales) return;
  const Argument scales{"block_scales", *block_scales};
  check.input(scales);
  check.dtype(scales, format_.scale_type);
  const std::int64_t k = format_.packing * elements_.shape[elements_.rank - 1];
  if (format_.element == kernels::WeightElement::kInteger) {
    format_.group = group_of(check, k, *block_scales);
  }
  const int block = format_.group;
  if (k % block != 0) check.bad_value(name_, " has K = ", k, "; expected a multiple of ", block);
  if (values_.column_stride != 1 && !is_empty(elements_)) {
    check.bad_value(name_, " has stride ", values_.column_stride, " along K; expected 1 in ",
                    format_.name);
  }
  const TensorView blocks = with_last_extent(elements_, k / block);
  check.same_shape(scales, {"the weight's blocks", blocks});
  block_scales_ = matrix_of(*block_scales);
  elements_ = with_last_extent(elements_, k);
  elements_.dtype = DType::kInt8;
}

void CheckedWeight::check_order(const Checks& check, const TensorView& order) {
  if (format_.element != kernels::WeightElement::kInteger) {
    check.bad_value("order came with ", name_, " in the format ", format_.name,
                    "; expected it only for int4 or int8_groups");
  }
  const Argument given{"order", order};
  check.input(given);
  check.dtype(given, DType::kInt32);
  const int last = elements_.rank - 1;
  check.rank(given, last, last == 1 ? "[K]" : "[E, K]");
  const std::int64_t inputs = order.shape[last - 1];
  if (last == 2) check.shape(given, {elements_.shape[0], inputs}, "a row for each group");
  order_ = {matrix_of(order), static_cast<int>(elements_.shape[last])};
  elements_ = with_last_extent(elements_, inputs);
}

void CheckedWeight::check_scales(const Checks& check, const TensorView& scales) {
  const Argument given{"scales", scales};
  check.input(given);
  check.dtype(given, DType::kFloat32);
  if (size_of(elements_.dtype) != 1) {
    check.bad_value("scales came with ", name_, " of dtype ", elements_.dtype,
                    "; expected them only for a quantised one");
  }
  const int last = elements_.rank - 1;
  TensorView expected = with_last_extent(
      elements_, kernels::ceil_div<std::int64_t>(elements_.shape[last], kernels::kScaleBlock));
  const bool along_k = scales.rank == elements_.rank && format_.group == 0;
  if (!along_k) --expected.rank;
  check.same_shape(given, {along_k ? "the weight's blocks" : "the weight's rows", expected});
  if (is_empty(scales)) return;
  scale_ = {.values = static_cast<const float*>(scales.data),
            .batch_stride = last == 2 ? scales.strides[0] : 0,
            .row_stride = scales.strides[last - 1],
            .k_stride = along_k && scales.shape[last] > 1 ? scales.strides[last] : 0};
}

void CheckedWeight::fill_in(kernels::GemmParams& params) const {
  params.b = values_;
  params.format = format_;
  params.b_scale = scale_;
  params.block_scales = block_scales_;
}

kernels::GemmParams grouped_params(const Checks& check, Argument a, const CheckedWeight& weight,
                                   const char* bias_name, const std::optional<TensorView>& bias,
                                   Activation activation, const TensorView& out) {
  const Argument b = weight.elements();
  check.input(a);
  check.rank(a, 2, "[T, K]");
  if (b.view.shape[0] == 0) check.bad_value(b.name, " has no groups; expected at least one");
  if (a.view.shape[1] != b.view.shape[2]) {
    check.bad_value(a.name, " has shape ", shape_of(a.view), " and ", b.name, " has shape ",
                    shape_of(b.view), "; expected the same K, not ", a.view.shape[1], " and ",
                    b.view.shape[2]);
  }
  LinearOptions options;
  options.activation = activation;
  kernels::GemmParams params = linear_params(check, a, {b.name, select(b.view, 0)}, out, options);
  weight.fill_in(params);
  params.groups = static_cast<int>(b.view.shape[0]);
  if (bias) {
    const Argument given{bias_name, *bias};
    check.input(given);
    check.floating(given);
    check.shape(given, {params.groups, params.n}, "a row for each group");
    params.bias = matrix_of(one_by_one(*bias));
  }
  return params;
}

}  // namespace fulmen::ops

#include "layers/pass.h"

#include <limits>

#include "core/text.h"
#include "core/views.h"
#include "kernels/portable.h"

namespace fulmen::layers {
namespace {

constexpr std::int64_t kAlignment = 256;

/// Where a dry pass's views point. It is never read.
std::byte nowhere;

}  // namespace

Pass::Pass(const PassOptions& options, const Batch& batch)
    : options_(options),
      batch_(batch),
      arena_(TensorView::contiguous(&nowhere, DType::kUInt8,
                                    {std::numeric_limits<std::int64_t>::max()})) {}

Pass::Pass(const PassOptions& options, const Batch& batch, const TensorView& arena,
           const Context& context, distributed::Collectives* collectives)
    : options_(options),
      batch_(batch),
      arena_(arena),
      context_(&context),
      collectives_(collectives),
      is_dry_(false) {}

TensorView Pass::allocate(DType dtype, std::initializer_list<std::int64_t> shape) {
  const TensorView view =
      TensorView::contiguous(slice(arena_, 0, used_, 0).data, dtype, shape, options_.device);
  used_ += kernels::round_up(view.shape[0] * view.strides[0] * size_of(dtype), kAlignment);
  peak_ = std::max(peak_, used_);
  if (used_ > arena_.shape[0]) {
    refuse("a step needs ", used_, " bytes of activations; expected at most ", arena_.shape[0]);
  }
  return view;
}

/// Hosts add up only fp32.
Partial Pass::partial(std::int64_t columns) {
  const bool sums_on_host = options_.ranks > 1 && options_.device == Device::cpu();
  return {allocate(sums_on_host ? DType::kFloat32 : options_.dtype, {tokens(), columns})};
}

Weight Pass::fp8_rows(std::int64_t columns) {
  return {allocate(DType::kFloat8E4M3, {tokens(), columns}), allocate(DType::kFloat32, {tokens()}),
          std::nullopt, WeightFormat::kFp8};
}

TensorView Pass::all_reduce(const Partial& term) {
  if (options_.ranks > 1) {
    launch([&](const Context& context) { collectives_->sum(term.values, context); });
  }
  return term.values;
}

TensorView Pass::all_gather(const TensorView& matrix) {
  const TensorView all = allocate(matrix.dtype, {options_.ranks, matrix.shape[0], matrix.shape[1]});
  launch([&](const Context& context) { collectives_->gather(matrix, all, context); });
  return all;
}

}  // namespace fulmen::layers

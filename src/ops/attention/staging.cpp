#include "ops/attention/staging.h"

#include <atomic>
#include <span>

#include "core/text.h"
#include "core/warning.h"
#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/attention/combine.h"
#include "kernels/cuda/attention/copy.h"
#include "kernels/portable.h"

namespace fulmen::ops {

using kernels::HeadShape;
using kernels::HeadTensor;

PaddedCopy plan_padded_copy(const HeadTensor& source, HeadShape shape, DType dtype) {
  std::int64_t elements = kernels::round_up(shape.head_dim, kernels::cuda::copy_padding(dtype));
  const auto next_stride = [&](std::int64_t source_stride, int& extent) -> std::int64_t {
    if (source_stride == 0 && extent > 1) {
      extent = 1;
      return 0;
    }
    const std::int64_t stride = elements;
    elements *= extent;
    return stride;
  };
  HeadTensor layout{.dtype = dtype};
  layout.head_stride = next_stride(source.head_stride, shape.heads);
  layout.row_stride = next_stride(source.row_stride, shape.rows);
  const std::int64_t batch_stride = next_stride(source.batch_stride, shape.batch);
  // A packed tensor keeps its batch stride of 0.
  layout.batch_stride = source.batch_stride == 0 ? 0 : batch_stride;
  return {layout, shape, static_cast<std::size_t>(elements * size_of(dtype))};
}

void Staging::add(HeadTensor& tensor, const HeadShape& shape, DType dtype) {
  const PaddedCopy plan = plan_padded_copy(tensor, shape, dtype);
  if (plan.bytes > 0) {
    entries_.at(count_++) = {tensor, &tensor, plan.shape, bytes_};
    bytes_ += kernels::round_up(plan.bytes, kWorkspaceAlignment);
  }
  tensor = plan.layout;
}

void Staging::add_result(HeadTensor& tensor, const HeadShape& shape) {
  if (tensor.dtype == DType::kFloat32) return;
  const kernels::cuda::Parts sum{tensor, shape, 1};
  if (sum.end() > 0) entries_.at(count_++) = {tensor, &tensor, shape, bytes_, true};
  bytes_ += kernels::round_up(sum.end(), kWorkspaceAlignment);
  tensor = sum.target(nullptr);
  if (shape.batch == 1) tensor.batch_stride = 0;  // As a packed tensor has it.
}

#ifdef FULMEN_HAS_CUDA
void* Staging::copy(GpuCall& call, std::size_t kernel_bytes) {
  std::byte* workspace = call.workspace(bytes_ + kernel_bytes);
  for (const Entry& entry : std::span(entries_).first(count_)) {
    entry.staged->data = workspace + entry.offset;
    if (!entry.is_result)
      kernels::cuda::copy_padded(entry.given, *entry.staged, entry.shape, call.launch());
  }
  return kernel_bytes == 0 ? nullptr : workspace + bytes_;
}

void Staging::finish(const GpuCall& call) const {
  for (const Entry& entry : std::span(entries_).first(count_)) {
    if (entry.is_result)
      kernels::cuda::add_parts({entry.given, entry.shape, 1}, entry.staged->data, call.launch());
  }
}
#endif

BiasCopy::BiasCopy(const kernels::ScoreTensor& bias, const kernels::AttentionProblem& problem)
    : shape_{1, problem.q_rows, problem.heads, problem.k_rows} {
  constexpr int kLeastBatch = 4;
  constexpr double kLeastScores = 1 << 24;  // Fewer don't repay the launch.
  constexpr std::size_t kMostBytes = 256 << 20;
  if (!bias.present() || size_of(bias.dtype) != 2 || bias.batch_stride != 0 ||
      bias.key_stride == 0 || problem.batch < kLeastBatch ||
      1.0 * problem.batch * problem.heads * problem.q_rows * problem.k_rows < kLeastScores) {
    return;
  }
  const HeadTensor rows{bias.data,       0,         bias.query_stride, bias.head_stride,
                        bias.key_stride, bias.dtype};
  if (!kernels::cuda::addressable(rows, shape_) &&
      plan_padded_copy(rows, shape_, bias.dtype).bytes <= kMostBytes) {
    rows_ = rows;
  }
}

kernels::ScoreModParams BiasCopy::planned(kernels::ScoreModParams mod_params) const {
  alignas(kWorkspaceAlignment) static char somewhere;
  if (rows_) {
    const HeadTensor layout = plan_padded_copy(*rows_, shape_, rows_->dtype).layout;
    mod_params.bias = {&somewhere, 0, layout.head_stride, layout.row_stride, 1, layout.dtype};
  }
  return mod_params;
}

void BiasCopy::add(Staging& staging) {
  if (rows_) staging.add(*rows_, shape_, rows_->dtype);
  added_ = true;
}

void BiasCopy::replace(kernels::ScoreTensor& bias) const {
  if (rows_ && added_)
    bias = {rows_->data, 0, rows_->head_stride, rows_->row_stride, 1, rows_->dtype};
}

void warn_of_copy_once(const Checks& check, const char* name) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  warn(concat(check.operation(), ": ", name,
              " is copied to padded workspace on every call, because the GPU reads a tensor in "
              "place only when its head dim has stride 1, and its address and other strides are "
              "non-negative multiples of 16 bytes. This warning is given once."));
}

}  // namespace fulmen::ops

#include "ops/gemm/run.h"

#include <atomic>
#include <utility>

#include "core/text.h"
#include "core/warning.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/gemm/reorder.h"
#include "kernels/cuda/device/sm80/limits.h"
#include "kernels/cuda/gemm/gemv/gemv.h"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/gemm/reorder.h"
#include "kernels/cuda/gemm/simt.h"
#include "kernels/cuda/gemm/sm80/gemm.h"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/tiles.h"
#include "kernels/cuda/quant/quantize.h"
#include "ops/backend_choice.h"
#include "ops/environment.h"
#include "ops/gemm/plan_cache.h"
#include "runtime/build.h"

namespace fulmen::ops {

using kernels::GemmParams;
using kernels::Matrix;

GemmCall::GemmCall(const Checks& check, Backend option, const Context& context)
    : check_(check),
      context_(context),
      backend_(require_backend(check, {check.device(), option, backend_variable()})) {
  if (backend_ == Backend::kCpu) return;
  if constexpr (runtime::kBuild.cuda) gpu_ = std::make_shared<GpuCall>(check, context);
}

GemmDevice GemmCall::device() const {
  const kernels::cuda::Launch& launch = gpu_->launch();
  return {backend_ == Backend::kSm90, launch.multiprocessors, launch.architecture,
          launch.shared_bytes};
}

GemmPlan GemmCall::plan(const GemmParams& params) const { return cached_plan(params, device()); }

std::byte* GemmCall::workspace(std::size_t bytes) const {
  if constexpr (runtime::kBuild.cuda) {
    if (gpu_) return gpu_->workspace(bytes);
  }
  if (bytes > 0) on_cpu_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
  return on_cpu_.get();
}

void GemmCall::reorder(GemmParams& params, const InputOrder& order, std::byte* memory) const {
  if (!order.is_given()) return;
  const GemmParams ordered = order.applied_to(params, memory);
  const kernels::ReorderParams copy{params, order.columns, ordered.a, ordered.k};
  if (backend_ == Backend::kCpu) {
    kernels::cpu::reorder(copy, cpu_threads(check_, context_));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::reorder(copy, gpu_->launch());
  }
  params = ordered;
}

void GemmCall::quantize(const kernels::QuantizeParams& params) const {
  if (backend_ == Backend::kCpu) {
    kernels::cpu::quantize(params, cpu_threads(check_, context_));
  } else if constexpr (runtime::kBuild.cuda) {
    kernels::cuda::quantize(params, gpu_->launch());
  }
}

void GemmCall::run_weight(GemmParams params, const InputOrder& order) const {
  if (!params.has_blocks()) return run(params, RightOperand::kWeight);
  if (params.batch == 0 || params.m == 0 || params.n == 0) return;
  if constexpr (runtime::kBuild.cuda) {
    if (gpu_ && run_dequantized(params, order)) return;
  }
  const std::size_t copy = order.bytes(params);
  GemmParams one = order.applied_to(params, nullptr);
  one.batch = 1;
  std::byte* memory = workspace(copy + (gpu_ ? plan(one).workspace_bytes : 0));
  reorder(params, order, memory);
  for (int left = std::exchange(params.batch, 1); left > 0; --left) {
    run(params, RightOperand::kWeight, memory + copy);
    for (Matrix* rows : {&params.a, &params.c, &params.out}) {
      rows->data = static_cast<std::byte*>(rows->data) + rows->batch_stride * size_of(rows->dtype);
    }
  }
}

void GemmCall::run(GemmParams params, RightOperand right, void* scratch) const {
  if (params.batch == 0 || params.m == 0 || params.n == 0) return;
  if (backend_ == Backend::kCpu) {
    kernels::cpu::gemm(params, cpu_threads(check_, context_));
  } else if constexpr (runtime::kBuild.cuda) {
    run_on_gpu(params, right, scratch);
  }
}

OperandCopy plan_operand_copy(const Matrix& source, int batch, int rows, int k) {
  constexpr int kRowAlignment = 16;
  const int element = size_of(source.dtype);
  const std::int64_t row_stride = kernels::round_up(k, kRowAlignment / element);
  const std::int64_t matrix_size = rows * row_stride;
  const bool shared = source.batch_stride == 0;
  const int copies = shared ? 1 : batch;
  const auto bytes = static_cast<std::size_t>(copies * matrix_size * element);
  return {{nullptr, shared ? 0 : matrix_size, row_stride, 1, source.dtype},
          copies,
          kernels::round_up(bytes, kWorkspaceAlignment)};
}

#ifdef FULMEN_HAS_CUDA

namespace {

namespace cuda = kernels::cuda;

constexpr const char* kReadInPlace =
    "read an operand in place only when one of its axes has stride 1 (K, for 8-bit and float32 "
    "operands), and its address and other strides are multiples of 16 bytes";

void warn_once(std::atomic<bool>& warned, const Checks& check, const char* name,
               const char* consequence, const char* rule) {
  if (warned.exchange(true)) return;
  warn(concat(check.operation(), ": ", name, consequence, ", because the tensor cores ", rule,
              ". This warning is given once."));
}

void warn_if_slow(const Checks& check, const GemmParams& params, const GemmPlan& plan) {
  constexpr const char* kSlow = " is read by a much slower SIMT kernel";
  if (plan.kernel == GemmKernel::kGemv && !cuda::gemv_uses_tensor_cores(params)) {
    static std::atomic<bool> warned{false};
    warn_once(warned, check, "the weight", kSlow,
              "take 16-bit rows, and both operands with stride 1 along K and with addresses, "
              "strides and lengths that are multiples of 16 bytes");
  }
  if (plan.kernel != GemmKernel::kSimt || !cuda::wants_tensor_cores(params)) return;
  if (params.is_k_grouped()) {
    static std::atomic<bool> warned{false};
    warn_once(warned, check, "each operand", kSlow,
              "take contiguous rows whose addresses are multiples of 16 bytes");
  } else {
    static std::atomic<bool> warned{false};
    warn_once(warned, check, "weight", kSlow, kReadInPlace);
  }
}

/// `allow_tf32` only permits, so a GPU without TF32 multiplies in float32.
void suit_older_gpus(const Checks& check, GemmParams& params, const cuda::Launch& launch) {
  using kernels::sm80::require_architecture;
  if (launch.architecture < 80) params.allow_tf32 = false;
  if (params.a.dtype == DType::kBFloat16) {
    require_architecture(launch, 80, check.operation(), "bfloat16");
  } else if (params.a.dtype == DType::kInt8) {
    require_architecture(launch, 75, check.operation(), "a GEMM of int8 operands");
  }
}

/// An operand that is copied to workspace, or nothing.
class StagedOperand {
 public:
  /// Gives `operand`, which is part of `params`, the layout of its copy if it needs one.
  void plan(const Checks& check, const char* name, const GemmParams& params, Matrix& operand,
            int rows) {
    if (cuda::reads_in_place(params, operand, rows)) return;
    static std::atomic<bool> warned{false};
    warn_once(warned, check, name, " is copied to padded workspace on every call", kReadInPlace);
    source_ = operand;
    rows_ = rows;
    copy_ = plan_operand_copy(operand, params.batch, rows, params.k);
    operand = copy_.layout;
  }

  [[nodiscard]] std::size_t bytes() const { return copy_.bytes; }

  void copy(Matrix& operand, int k, std::byte* memory, const GpuCall& call) const {
    if (bytes() == 0) return;
    operand.data = memory;
    cuda::copy_matrix(source_, operand, copy_.batch, rows_, k, call.launch());
  }

 private:
  Matrix source_;
  int rows_ = 0;
  OperandCopy copy_;
};

}  // namespace

void GemmCall::run_on_gpu(GemmParams& params, RightOperand right, void* scratch) const {
  if (backend_ != Backend::kSm90) suit_older_gpus(check_, params, gpu_->launch());
  StagedOperand a;
  StagedOperand b;
  const bool is_dense = !params.has_blocks() && !params.is_grouped() && !params.is_k_grouped();
  if (is_dense && cuda::wants_tensor_cores(params)) {
    if (right == RightOperand::kMayBeCopied) {
      a.plan(check_, "a", params, params.a, params.m);
      b.plan(check_, "b", params, params.b, params.n);
    } else if (cuda::reads_in_place(params, params.b, params.n)) {
      a.plan(check_, "x", params, params.a, params.m);
    }
  }
  const GemmPlan chosen = plan(params);
  warn_if_slow(check_, params, chosen);
  if (scratch != nullptr) return launch_gemm(params, chosen, scratch, gpu_->launch());

  const std::size_t copies = a.bytes() + b.bytes();
  std::byte* workspace = gpu_->workspace(copies + chosen.workspace_bytes);
  a.copy(params.a, params.k, workspace, *gpu_);
  b.copy(params.b, params.k, workspace + a.bytes(), *gpu_);
  launch_gemm(params, chosen, workspace + copies, gpu_->launch());
}

bool GemmCall::run_dequantized(GemmParams params, const InputOrder& order) const {
  if (backend_ != Backend::kSm90) suit_older_gpus(check_, params, gpu_->launch());
  const GemmParams ordered = order.applied_to(params, nullptr);
  if (!dequantizes_first(ordered, device())) return false;
  const GemmPlan chosen = plan(dequantized(ordered, nullptr));
  const std::size_t copy = order.bytes(params);
  const std::size_t weight = kernels::round_up(dequantized_bytes(ordered), kWorkspaceAlignment);
  std::byte* memory = workspace(copy + weight + chosen.workspace_bytes);
  reorder(params, order, memory);
  cuda::dequantize(params, memory + copy, gpu_->launch());
  launch_gemm(dequantized(params, memory + copy), chosen, memory + copy + weight, gpu_->launch());
  return true;
}

void launch_gemm(const GemmParams& params, const GemmPlan& plan, void* workspace,
                 const cuda::Launch& launch) {
  switch (plan.kernel) {
    case GemmKernel::kSimt:
      return cuda::simt_gemm(params, launch);
    case GemmKernel::kGemv:
      return cuda::gemv(params, launch);
    case GemmKernel::kSm80:
      return kernels::sm80::gemm(params, plan, workspace, launch);
    case GemmKernel::kLargeM:
    case GemmKernel::kMediumM:
    case GemmKernel::kSmallM:
    case GemmKernel::kTinyM:
      if constexpr (runtime::kBuild.sm90) kernels::sm90::gemm(params, plan, workspace, launch);
  }
}

#endif

}  // namespace fulmen::ops

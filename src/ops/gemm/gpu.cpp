#include "ops/gemm/gpu.h"

#include <atomic>

#include "core/text.h"
#include "core/warning.h"
#include "kernels/cuda/device/sm80/limits.h"
#include "kernels/cuda/gemm/matrix.h"
#include "kernels/cuda/gemm/sm80/gemm.h"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/tiles.h"
#include "ops/gpu_call.h"
#include "runtime/build.h"

namespace fulmen::ops {

using kernels::Matrix;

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
using kernels::GemmParams;

void warn_once(std::atomic<bool>& warned, const Checks& check, const char* name,
               const char* consequence) {
  if (warned.exchange(true)) return;
  warn(concat(check.operation(), ": ", name, consequence,
              ", because the tensor cores read an operand in place only when one of its axes has "
              "stride 1 (K, for 8-bit and float32 operands), and its address and other strides are "
              "multiples of 16 bytes. This warning is given once."));
}

/// `allow_tf32` only permits, so a GPU without TF32 multiplies in float32.
void suit_older_gpus(const Checks& check, GemmParams& params, const cuda::Launch& launch) {
  using kernels::sm80::require_architecture;
  if (launch.architecture < 80) params.allow_tf32 = false;
  if (params.a.dtype == DType::kBFloat16) {
    require_architecture(launch, 80, check.operation(), "bfloat16");
  } else if (params.a.dtype == DType::kInt8) {
    require_architecture(launch, 75, check.operation(), "a product of int8 operands");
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
    warn_once(warned, check, name, " is copied to padded workspace on every call");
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

void run_on_gpu(const Checks& check, Backend backend, GemmParams params, RightOperand right,
                const Context& context) {
  GpuCall call(check, context);
  const bool on_hopper = backend == Backend::kSm90;
  if (!on_hopper) suit_older_gpus(check, params, call.launch());
  StagedOperand a;
  StagedOperand b;
  if (cuda::wants_tensor_cores(params)) {
    if (right == RightOperand::kMayBeCopied) {
      a.plan(check, "a", params, params.a, params.m);
      b.plan(check, "b", params, params.b, params.n);
    } else if (cuda::reads_in_place(params, params.b, params.n)) {
      a.plan(check, "x", params, params.a, params.m);
    } else {
      static std::atomic<bool> warned{false};
      warn_once(warned, check, "weight", " is read by a much slower SIMT kernel");
    }
  }

  const std::size_t copies = a.bytes() + b.bytes();
  std::byte* workspace = call.workspace(
      copies + (on_hopper ? 0 : kernels::sm80::gemm_workspace(params, call.launch())));
  a.copy(params.a, params.k, workspace, call);
  b.copy(params.b, params.k, workspace + a.bytes(), call);
  if (!on_hopper) {
    kernels::sm80::gemm(params, workspace + copies, call.launch());
  } else if constexpr (runtime::kBuild.sm90) {
    kernels::sm90::gemm(params, call.launch());
  }
}

#endif

}  // namespace fulmen::ops

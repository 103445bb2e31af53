// Runs any checked GEMM. On a GPU it stages the operands that the tensor cores can't read in place,
// plans, takes workspace and launches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "fulmen/backend.h"
#include "fulmen/tensor.h"
#include "ops/checks.h"
#include "ops/gemm/input_order.h"
#include "ops/gemm/plan.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {

enum class RightOperand : std::uint8_t { kMayBeCopied, kWeight };

/// Finds a backend for one operation, which may be made of several GEMMs.
class GemmCall {
 public:
  GemmCall(const Checks& check, Backend option, const Context& context);

  /// Null on the CPU.
  [[nodiscard]] GpuCall* gpu() const { return gpu_.get(); }
  /// Only on a GPU.
  [[nodiscard]] GemmPlan plan(const kernels::GemmParams& params) const;

  /// Takes the call's workspace, unless the caller has taken it. That caller gives `scratch`, the
  /// plan's part of it, which is one word with groups along M.
  void run(kernels::GemmParams params, RightOperand right, void* scratch = nullptr) const;
  /// For a b that is a Weight. It takes the call's workspace.
  void run_weight(kernels::GemmParams params, const InputOrder& order) const;

  /// The GPU's workspace, or on the CPU memory that lives as long as this. Call it once.
  [[nodiscard]] std::byte* workspace(std::size_t bytes) const;
  /// Queues the copy that `order` needs, if any, into `memory`, and gives it to `params`.
  void reorder(kernels::GemmParams& params, const InputOrder& order, std::byte* memory) const;
  void quantize(const kernels::QuantizeParams& params) const;

 private:
  [[nodiscard]] GemmDevice device() const;
  /// Returns false, having done nothing, unless that is the faster way.
  [[nodiscard]] bool run_dequantized(kernels::GemmParams params, const InputOrder& order) const;
  void run_on_gpu(kernels::GemmParams& params, RightOperand right, void* scratch) const;

  const Checks& check_;
  const Context& context_;
  Backend backend_;
  std::shared_ptr<GpuCall> gpu_;  // Unlike a unique_ptr, it needs no destructor in a CPU build.
  mutable std::unique_ptr<std::byte[]> on_cpu_;
};

/// Queues the kernels of a plan.
void launch_gemm(const kernels::GemmParams& params, const GemmPlan& plan, void* workspace,
                 const kernels::cuda::Launch& launch);

struct OperandCopy {
  kernels::Matrix layout;  ///< With no data.
  int batch = 0;           ///< What is copied: 1 for a broadcast batch.
  std::size_t bytes = 0;   ///< Rounded up, so that what follows in the workspace is aligned.
};

/// K is contiguous and rows are padded to 16 bytes. A broadcast batch stays broadcast.
OperandCopy plan_operand_copy(const kernels::Matrix& source, int batch, int rows, int k);

}  // namespace fulmen::ops

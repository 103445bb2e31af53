// Checks a weight and its scales, and runs the GEMMs that the GEMM kernels don't take.
#pragma once

#include <memory>
#include <optional>

#include "fulmen/gemm.h"
#include "kernels/params/weight_gemm.h"
#include "ops/checks.h"
#include "ops/gpu_call.h"

namespace fulmen::ops {

/// A weight whose tensors fit each other.
class CheckedWeight {
 public:
  /// `rank` is 2, or 3 with groups.
  CheckedWeight(const Checks& check, const char* name, const Weight& weight, int rank);

  /// The values, as if each had a byte at least. Its strides are the stored ones.
  [[nodiscard]] Argument elements() const { return {name_, elements_}; }
  /// Gives `params` the weight as its b.
  void fill_in(kernels::WeightGemmParams& params) const;

 private:
  void check_4_bits(const Checks& check, const TensorView& block_scales);
  void check_scales(const Checks& check, const TensorView& scales);

  const char* name_;
  TensorView elements_;
  kernels::Matrix values_, block_scales_;
  kernels::OperandScale scale_;
};

/// A grouped GEMM, but for its `ends`. `bias` is [E, N].
kernels::WeightGemmParams grouped_params(const Checks& check, Argument a,
                                         const CheckedWeight& weight, const char* bias_name,
                                         const std::optional<TensorView>& bias,
                                         Activation activation, const TensorView& out);

/// Finds a backend, and holds a call if it is a GPU's.
class OptionalGpuCall {
 public:
  OptionalGpuCall(const Checks& check, Backend option, const Context& context);

  /// Null on the CPU.
  [[nodiscard]] GpuCall* get() const { return call_.get(); }
  /// Whether the GEMM goes to Hopper's GEMM kernels, and not to the one that all GPUs share.
  [[nodiscard]] bool uses_hopper(const kernels::WeightGemmParams& params) const;

 private:
  Backend backend_;
  std::shared_ptr<GpuCall> call_;  // Unlike a unique_ptr, it needs no destructor in a CPU build.
};

void run_weight_gemm(const Checks& check, const kernels::WeightGemmParams& params,
                     const OptionalGpuCall& call, const Context& context);

}  // namespace fulmen::ops

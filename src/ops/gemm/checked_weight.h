// Checks a weight's tensors against its format, and gives them to a GEMM.
#pragma once

#include <optional>

#include "fulmen/gemm.h"
#include "kernels/params/gemm.h"
#include "ops/checks.h"
#include "ops/gemm/input_order.h"

namespace fulmen::ops {

/// A weight whose tensors fit each other.
class CheckedWeight {
 public:
  /// `rank` is 2, or 3 with groups.
  CheckedWeight(const Checks& check, const char* name, const Weight& weight, int rank);

  /// The values, as if each input had a byte at least. Its strides are the stored ones.
  [[nodiscard]] Argument elements() const { return {name_, elements_}; }
  [[nodiscard]] const kernels::FormatTraits& format() const { return format_; }
  [[nodiscard]] const InputOrder& order() const { return order_; }
  /// Gives `params` the weight as its b.
  void fill_in(kernels::GemmParams& params) const;

 private:
  void check_format(const Checks& check, const std::optional<TensorView>& block_scales);
  void check_order(const Checks& check, const TensorView& order);
  void check_scales(const Checks& check, const TensorView& scales);

  const char* name_;
  TensorView elements_;
  kernels::FormatTraits format_;
  kernels::Matrix values_, block_scales_;
  kernels::OperandScale scale_;
  InputOrder order_;
};

/// A grouped GEMM, but for its `ends`. `bias` is [E, N].
kernels::GemmParams grouped_params(const Checks& check, Argument a, const CheckedWeight& weight,
                                   const char* bias_name, const std::optional<TensorView>& bias,
                                   Activation activation, const TensorView& out);

}  // namespace fulmen::ops

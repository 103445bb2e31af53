// The steps of a layer of experts between its grouped GEMMs, for the Python front to train with.
#pragma once

#include <optional>

#include "fulmen/experts.h"

namespace fulmen::ops {

/// For rows that are multiplied by a weight each after SwiGLU.
struct SwigluBackward {
  TensorView dout;      ///< [R, I]: the gradient of the weighted rows.
  TensorView weights;   ///< Contiguous fp32 [R].
  TensorView dsums;     ///< Written.
  TensorView dweights;  ///< Written; as `weights`.
};

/// Writes SwiGLU of `sums`, [R, 2 I], to `out`, [R, I]; with `backward`, times the weights. The
/// options' gate must be one that mixture_of_experts takes. The forward pass has the arithmetic of
/// a GEMM's epilogue, so fp32 sums give that GEMM's bits.
void swiglu(const TensorView& sums, const TensorView& out,
            const std::optional<SwigluBackward>& backward, const ExpertsOptions& options,
            const Context& context);

/// out[t] is the sum over j of weights[t, j] * results[rows[t, j]]. `rows` is int32, and must name
/// rows that exist; it and `weights` are contiguous.
void combine_experts(const TensorView& results, const TensorView& rows, const TensorView& weights,
                     const TensorView& out, Backend backend, const Context& context);

}  // namespace fulmen::ops

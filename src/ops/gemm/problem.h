// Checks the arguments of a GEMM, and turns them into the kernels' parameters.
#pragma once

#include "fulmen/gemm.h"
#include "kernels/params/gemm.h"
#include "ops/checks.h"

namespace fulmen::ops {

/// The last two axes of a view, and the one before them if there is one. A missing axis gets the
/// stride 0, as does a batch of 1.
kernels::Matrix matrix_of(const TensorView& view);

kernels::GemmParams gemm_params(const Checks& check, const TensorView& a, const TensorView& b,
                                const TensorView& out, const GemmOptions& options);

/// `weight` is a checked matrix.
kernels::GemmParams linear_params(const Checks& check, Argument x, Argument weight,
                                  const TensorView& out, const LinearOptions& options);

/// Makes one GEMM of a batch that shares b, if its rows are evenly spaced, so that b is read
/// once.
void fold_batch_into_rows(kernels::GemmParams& params);

}  // namespace fulmen::ops

// Copies tensors into a layout that other kernels can read. Free of CUDA's headers.
#pragma once

#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// A padded head dim is a multiple of this many elements.
constexpr int copy_padding(DType dtype) { return dtype == DType::kFloat8E4M3 ? 16 : 8; }

/// Converts between fp32, fp16 and bf16, or from FP8 to itself or bf16. `source` has any strides.
/// `target` is addressable, has room for the padded head dim, and gets zeros there. `shape` is not
/// empty.
void copy_padded(const HeadTensor& source, const HeadTensor& target, const HeadShape& shape,
                 const Launch& launch);

}  // namespace fulmen::kernels::cuda

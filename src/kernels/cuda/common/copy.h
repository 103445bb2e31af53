// Copies tensors into a layout that other kernels can read. Free of CUDA's headers.
#pragma once

#include "kernels/attention.h"
#include "kernels/cuda/launch.h"

namespace fulmen::kernels::cuda {

/// A padded head dim is a multiple of this many elements.
inline constexpr int kCopyPadding = 8;

/// Converts between any float dtypes and strides. `target` has room for the padded head dim, and
/// gets zeros there. `shape` is not empty.
void copy_padded(const HeadTensor& source, const HeadTensor& target, const HeadShape& shape,
                 const Launch& launch);

}  // namespace fulmen::kernels::cuda

// The merge of partial attention results, on any GPU. Free of CUDA's headers.
//
// Tensors may have any strides and float dtypes. The shape is not empty.
#pragma once

#include "kernels/params/attention.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void merge(const MergeParams& params, const Launch& launch);
void merge_backward(const MergeBackwardParams& params, const Launch& launch);

}  // namespace fulmen::kernels::cuda

// The kernels between a model's products, and its sampler. Free of CUDA's headers.
#pragma once

#include <cstddef>

#include "kernels/params/layers.h"
#include "kernels/params/sampling.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels::cuda {

void embedding(const EmbeddingParams& params, const Launch& launch);

/// It reads the weights and the bias while earlier kernels may still be running.
void norm(const NormParams& params, const Launch& launch);
/// Whether `norm` can write `fp8` too: when a block holds a whole row in registers.
bool norm_holds_rows(const NormParams& params);

bool gate_heads_takes(const GateHeadsParams& params);
void gate_heads(const GateHeadsParams& params, const Launch& launch);

void scale_rows(const ScaleRowsParams& params, const Launch& launch);
void rotate(const RotateParams& params, const Launch& launch);

std::size_t sampling_workspace(const SamplingParams& params);
void sample(const SamplingParams& params, void* workspace, const Launch& launch);

}  // namespace fulmen::kernels::cuda

// A thread writes one logit.
#include "kernels/cuda/layers/spread.h"

#include "kernels/cuda/device/launch.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads)
    spread_kernel(const __grid_constant__ SpreadParams params) {
  pdl_trigger();
  pdl_wait();
  const int block = static_cast<int>(blockIdx.x);
  const int token = block / params.rows * kThreads + static_cast<int>(threadIdx.x);
  if (token < params.tokens) params.write(block % params.rows, token);
}

}  // namespace

void spread_logits(const SpreadParams& params, const Launch& launch) {
  launch_kernel<spread_kernel>(params, {params.rows * ceil_div(params.tokens, kThreads), kThreads},
                               launch, "spread_logits");
}

}  // namespace fulmen::kernels::cuda

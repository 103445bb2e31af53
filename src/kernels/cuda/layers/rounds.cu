#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/layers/rounds.h"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kLookupThreads = 1024;
constexpr int kThreads = 256;

/// A block for each sequence.
__global__ void __launch_bounds__(kLookupThreads)
    lookup_kernel(const __grid_constant__ NgramParams params) {
  __shared__ std::uint32_t best;
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread == 0) best = 0;
  __syncthreads();
  pdl_wait();
  pdl_trigger();
  const NgramText text(params, static_cast<int>(blockIdx.x));
  std::uint32_t own = 0;
  for (int position = thread; position < text.last(); position += kLookupThreads)
    own = max(own, text.rank(position));
  if (own > 0) atomicMax(&best, own);
  __syncthreads();
  if (thread < text.drafts()) text.write_draft(best, thread);
}

/// The next kernel doesn't start early, as it may look at the inputs before it waits.
__global__ void __launch_bounds__(kThreads)
    patch_kernel(const __grid_constant__ PatchParams params) {
  pdl_wait();
  const int count = *params.count;
  for (auto i = static_cast<int>(threadIdx.x); i < count; i += kThreads)
    params.apply(params.patches[i]);
}

__global__ void __launch_bounds__(kThreads)
    accept_kernel(const __grid_constant__ AcceptParams params) {
  pdl_wait();
  pdl_trigger();
  const auto sequence = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (sequence < params.sequences) params.accept(sequence);
}

}  // namespace

void look_up_drafts(const NgramParams& params, const Launch& launch) {
  launch_kernel<lookup_kernel>(params, {params.sequences, kLookupThreads}, launch,
                               "look_up_drafts");
}

void patch_inputs(const PatchParams& params, const Launch& launch) {
  launch_kernel<patch_kernel>(params, {1, kThreads}, launch, "patch_inputs");
}

void accept_drafts(const AcceptParams& params, const Launch& launch) {
  launch_kernel<accept_kernel>(params, {ceil_div(params.sequences, kThreads), kThreads}, launch,
                               "accept_drafts");
}

}  // namespace fulmen::kernels::cuda

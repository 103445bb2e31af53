// The attention kernels on the GPU. The operations choose one for each call.
//
// Dense kernels: q, k, v and dout have the same dtype and are `addressable`, and there are queries
// and keys. All other tensors may have any strides. Paged kernels read q and the pools in place,
// whatever their strides. The value dim is never 0. The workspace is aligned to
// 256 bytes and may hold anything.
#pragma once

#include <cstddef>

#include "kernels/params/attention.h"
#include "kernels/params/paged_attention.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels {
namespace cuda {

template <typename Params>
struct Kernel {
  std::size_t (*workspace)(const Params&, const ScoreModParams&, const Launch&);
  void (*run)(const Params&, const ScoreModParams&, const Launch&);
  /// By cost.h, where another kernel could take the same call.
  double (*time)(const Params&, const ScoreModParams&, const Launch&) = nullptr;
};

using ForwardKernel = Kernel<AttentionForwardParams>;
/// Writes dq, dk and dv.
using BackwardKernel = Kernel<AttentionBackwardParams>;
using PagedKernel = Kernel<PagedAttentionParams>;

}  // namespace cuda

/// Hopper, in fp16 and bf16. The d512 kernels take the head dims above kMaxHeadDim.
namespace sm90 {
cuda::ForwardKernel forward_kernels();
cuda::BackwardKernel backward_kernels();
cuda::PagedKernel paged_kernels();
cuda::ForwardKernel d512_forward_kernels();
cuda::BackwardKernel d512_backward_kernels();

/// FP8 inputs, for the calls that `takes_fp8` accepts.
cuda::ForwardKernel fp8_forward_kernels();
bool takes_fp8(const AttentionProblem& problem, const ScoreModParams& mod_params);
}  // namespace sm90

/// Every other GPU, in fp16 and bf16.
namespace sm80 {
cuda::ForwardKernel forward_kernels();
cuda::BackwardKernel backward_kernels();
cuda::PagedKernel paged_kernels();
}  // namespace sm80

/// Tiny sequences, few queries and few keys, under either backend: the calls that `takes` accepts.
namespace small {
cuda::ForwardKernel forward_kernels();
cuda::BackwardKernel backward_kernels();
}  // namespace small

/// fp32 inputs, under either backend.
namespace fp32 {
cuda::ForwardKernel forward_kernels();
cuda::BackwardKernel backward_kernels();
cuda::PagedKernel paged_kernels();
}  // namespace fp32

}  // namespace fulmen::kernels

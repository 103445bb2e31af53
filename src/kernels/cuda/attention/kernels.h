// The families of attention kernels on the GPU. The operations choose one for each call.
//
// Dense kernels: q, k, v and dout have the same dtype and are `addressable`, and there are queries
// and keys. All other tensors may have any strides. Paged kernels read q and the pools in place,
// whatever their strides. The variant's value dim is never 0. The workspace is aligned to 256 bytes
// and may hold anything.
#pragma once

#include <cstddef>

#include "kernels/params/attention.h"
#include "kernels/params/paged_attention.h"
#include "kernels/params/score_mod.h"
#include "runtime/cuda/launch.h"

namespace fulmen::kernels {
namespace cuda {

template <typename Params>
struct Family {
  std::size_t (*workspace)(const Params&, const AttentionVariant&, const Launch&);
  void (*run)(const Params&, const AttentionVariant&, const Launch&);
};

using ForwardFamily = Family<AttentionForwardParams>;
/// Writes dq, dk and dv.
using BackwardFamily = Family<AttentionBackwardParams>;
using PagedFamily = Family<PagedAttentionParams>;

}  // namespace cuda

/// Hopper, in fp16 and bf16. The wide families take the head dims above kMaxHeadDim.
namespace sm90 {
cuda::ForwardFamily forward_family();
cuda::BackwardFamily backward_family();
cuda::PagedFamily paged_family();
cuda::ForwardFamily wide_forward_family();
cuda::BackwardFamily wide_backward_family();

/// FP8 inputs, for the calls that `takes_fp8` accepts.
cuda::ForwardFamily fp8_forward_family();
bool takes_fp8(const AttentionProblem& problem, const AttentionVariant& variant);
}  // namespace sm90

/// Every other GPU, in fp16 and bf16.
namespace sm80 {
cuda::ForwardFamily forward_family();
cuda::BackwardFamily backward_family();
cuda::PagedFamily paged_family();
}  // namespace sm80

/// fp32 inputs, under either backend.
namespace fp32 {
cuda::ForwardFamily forward_family();
cuda::BackwardFamily backward_family();
cuda::PagedFamily paged_family();
}  // namespace fp32

}  // namespace fulmen::kernels

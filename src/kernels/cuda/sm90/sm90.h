// The Hopper backend: fp16 and bf16.
//
// q, k, v and dout must have the same dtype and be `addressable`. All other tensors may have any
// strides. The workspace is aligned to 256 bytes and may hold anything.
#pragma once

#include <cstddef>

#include "kernels/attention.h"
#include "kernels/cuda/launch.h"
#include "kernels/paged_attention.h"

namespace fulmen::kernels::sm90 {

/// Whether TMA can reach the tensor: unit stride along the head dim, and an address and other
/// strides that are multiples of 16 bytes and not negative. Axes of size 1 don't count.
bool addressable(const HeadTensor& tensor, const HeadShape& shape);

/// Whether every head vector is dense, and made of whole, aligned chunks of 16 bytes. The paged
/// kernel reads any other tensor byte by byte.
bool has_whole_chunks(const HeadTensor& tensor, const HeadShape& shape);

std::size_t attention_forward_workspace(const AttentionForwardParams& params);
void attention_forward(const AttentionForwardParams& params, const cuda::Launch& launch);

std::size_t attention_backward_workspace(const AttentionBackwardParams& params,
                                         const cuda::Launch& launch);
void attention_backward(const AttentionBackwardParams& params, const cuda::Launch& launch);

/// Reads q and the pools in place, whatever their strides.
std::size_t paged_attention_workspace(const PagedAttentionParams& params,
                                      const cuda::Launch& launch);
void paged_attention(const PagedAttentionParams& params, const cuda::Launch& launch);

}  // namespace fulmen::kernels::sm90

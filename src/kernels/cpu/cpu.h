// The CPU backend. It takes fp16, bf16 and fp32 with any strides, needs no workspace from the
// caller, and is always deterministic. `threads` is at least 1.
#pragma once

#include "kernels/params/attention.h"
#include "kernels/params/gemm.h"
#include "kernels/params/layers.h"
#include "kernels/params/paged_attention.h"
#include "kernels/params/routing.h"
#include "kernels/params/sampling.h"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cpu {

void attention_forward(const AttentionForwardParams& params, int threads,
                       const ScoreModParams& mod_params = {});
void attention_backward(const AttentionBackwardParams& params, int threads,
                        const ScoreModParams& mod_params = {},
                        const ScoreModGradients& gradients = {});
/// Of the score modifiers, takes the value dim, softcap, slopes and sinks.
void paged_attention(const PagedAttentionParams& params, int threads,
                     const ScoreModParams& mod_params = {});
/// A `value_dim` of 0 is the head dim of k.
void append_kv(const AppendParams& params, int threads, int value_dim = 0);
void merge(const MergeParams& params, int threads);
void merge_backward(const MergeBackwardParams& params, int threads);
void gemm(const GemmParams& params, int threads);
void quantize(const QuantizeParams& params, int threads);
void route(const Routing& routing, int threads);
void combine(const CombineParams& params, int threads);
void embedding(const EmbeddingParams& params, int threads);
void norm(const NormParams& params, int threads);
void scale_rows(const ScaleRowsParams& params, int threads);
void rotate(const RotateParams& params, int threads);
void copy(const CopyParams& params, int threads);
void sample(const SamplingParams& params, int threads);

/// The vector instructions in use, such as "AVX2".
const char* instruction_set();

}  // namespace fulmen::kernels::cpu

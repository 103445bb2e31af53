// A score modifier's numbers for one head, and the arithmetic that they take part in.
#pragma once

#include "kernels/cuda/device/elements.cuh"
#include "kernels/params/score_mod.h"

namespace fulmen::kernels::cuda {

/// `index` is the sequence's, for sequence_at. The spare rows have no entry, and get `absent`.
FULMEN_DEVICE float head_value(const HeadValues& values, const AttentionProblem& problem, int index,
                               int head, float absent) {
  if (!values.present() || index >= problem.batch) return absent;
  return load_float(values.data, values.dtype, values.offset(index, head));
}

/// One of q_scale, k_scale and v_scale.
FULMEN_DEVICE float input_scale(const HeadValues& scales, const AttentionProblem& problem,
                                int index, int head) {
  return head_value(scales, problem, index, head, scales.value);
}

/// Adds a sink, which may be -inf, to a denominator of OnlineSoftmax::finish.
FULMEN_DEVICE void add_sink(float sink, float& factor, float& lse) {
  if (sink == -kInfinity) return;
  const bool leads = lse < sink;
  const float smaller_share = fast_exp2(-fabsf(lse - sink) * kLog2E);
  factor *= (leads ? smaller_share : 1.0F) * fast_reciprocal(1.0F + smaller_share);
  lse = (leads ? sink : lse) + fast_log2(1.0F + smaller_share) * kLn2;
}

FULMEN_DEVICE void add_sink(float sink, float (&factor)[2], float (&lse)[2]) {
  add_sink(sink, factor[0], lse[0]);
  add_sink(sink, factor[1], lse[1]);
}

FULMEN_DEVICE float sink_of(const HeadValues& sinks, const AttentionProblem& problem, int index,
                            int head) {
  return head_value(sinks, problem, index, head, -kInfinity);
}

/// Outside these bounds a cap changes no result, but tanh's argument would leave fp32.
FULMEN_HOST_DEVICE float bounded_softcap(const ScoreModParams& mod_params) {
  return clamped(mod_params.softcap, 0x1p-64F, 0x1p64F);
}

/// Unless kExact, its relative error is 2^-11, which 16-bit scores have anyway.
template <bool kExact>
FULMEN_DEVICE float softcap_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  if constexpr (!kExact) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return tanhf(x);
}

}  // namespace fulmen::kernels::cuda

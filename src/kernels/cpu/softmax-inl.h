// Online softmax over a tile of scores, and its derivative.
//
// A NaN score may or may not reach the row's max, but always reaches its sum and its output.
#if defined(FULMEN_CPU_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_SOFTMAX_INL_H
#undef FULMEN_CPU_SOFTMAX_INL_H
#else
#define FULMEN_CPU_SOFTMAX_INL_H
#endif

#include "kernels/cpu/exp-inl.h"
#include "kernels/cpu/scores-inl.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

HWY_INLINE void raise_max(const RunningSoftmax& running, int row, float max) {
  const Floats factor = exp_nonpositive(splat(running.max[row] - max));
  running.max[row] = max;
  running.sum[row] *= hn::GetLane(factor);
  float* out = running.out.row(row);
  for (int d = 0; d < running.head_dim; d += kLanes) store(hn::Mul(load(out + d), factor), out + d);
}

/// Replaces scores by exp(score - max), and returns their sum.
HWY_INLINE float exponentiate(float* scores, int columns, float max) {
  // A row that has seen no key must not compute -inf - -inf.
  const Floats reference = splat(max == kMinusInfinity ? 0.0F : max);
  Floats sum = splat(0.0F);
  for (int j = 0; j < columns; j += kLanes) {
    const Floats weights = exp_nonpositive(hn::Sub(load(scores + j), reference));
    store(weights, scores + j);
    sum = hn::Add(sum, weights);
  }
  return sum_of(sum);
}

// Both routines pass over the rows twice, so that the processor overlaps one row's reduction with
// the next row's arithmetic.

inline void softmax_step(const ScoreTile& tile, const RunningSoftmax& running) {
  for (int row = 0; row < tile.rows; ++row) {
    const float max = finish_scores(tile, row);
    if (max > running.max[row]) raise_max(running, row, max);
  }
  for (int row = 0; row < tile.rows; ++row) {
    running.sum[row] += exponentiate(tile.values.row(row), tile.keys.size(), running.max[row]);
  }
}

inline void softmax_backward(const ScoreTile& tile, const SoftmaxGradient& gradient) {
  for (int row = 0; row < tile.rows; ++row) finish_scores(tile, row);
  const int columns = tile.keys.size();
  for (int row = 0; row < tile.rows; ++row) {
    float* scores = tile.values.row(row);
    float* gradients = gradient.values.row(row);
    const Floats lse = splat(gradient.lse[row]);
    const Floats delta = splat(gradient.delta[row]);
    for (int j = 0; j < columns; j += kLanes) {
      // An LSE that was rounded elsewhere can lie below a score. Unlike Min, this keeps NaN.
      const Floats excess = hn::Sub(load(scores + j), lse);
      const Floats p = exp_nonpositive(hn::IfThenZeroElse(hn::Gt(excess, splat(0.0F)), excess));
      store(p, scores + j);
      store(product_gradient(tile, hn::Mul(p, hn::Sub(load(gradients + j), delta))), gradients + j);
    }
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

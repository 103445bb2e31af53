// Online softmax over a tile of scores, and its derivative.
//
// A NaN score may or may not reach the row's max, but always reaches its sum and its output.
#if defined(FULMEN_CPU_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_SOFTMAX_INL_H
#undef FULMEN_CPU_SOFTMAX_INL_H
#else
#define FULMEN_CPU_SOFTMAX_INL_H
#endif

#include "kernels/cpu/simd/exp-inl.h"
#include "kernels/cpu/simd/scores-inl.h"
#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// Vectors that go through the exponential together.
inline constexpr int kBatch = 4;

HWY_INLINE void raise_max(const RunningSoftmax& running, int row, float max) {
  Vectors<1> factor{splat(running.max[row] - max)};
  exp_nonpositive(factor);
  running.max[row] = max;
  running.sum[row] *= hn::GetLane(factor[0]);
  float* out = running.out.row(row);
  for (int d = 0; d < running.head_dim; d += kLanes) {
    store(hn::Mul(load(out + d), factor[0]), out + d);
  }
}

template <int kCount>
HWY_INLINE void exponentiate(float* scores, Floats max, Floats& sum) {
  Vectors<kCount> weights;
  for (int i = 0; i < kCount; ++i) weights[i] = hn::Sub(load(scores + i * kLanes), max);
  exp_nonpositive(weights);
  for (int i = 0; i < kCount; ++i) {
    store(weights[i], scores + i * kLanes);
    sum = hn::Add(sum, weights[i]);
  }
}

template <int kCount>
HWY_INLINE void differentiate(const ScoreTile& tile, const SoftmaxGradient& gradient, int row,
                              int column) {
  float* scores = tile.values.row(row) + column;
  float* gradients = gradient.values.row(row) + column;
  Vectors<kCount> p;
  for (int i = 0; i < kCount; ++i) {
    const Floats excess = hn::Sub(load(scores + i * kLanes), splat(gradient.lse[row]));
    // An LSE that was rounded elsewhere can lie below a score. Unlike Min, this keeps NaN.
    p[i] = hn::IfThenZeroElse(hn::Gt(excess, splat(0.0F)), excess);
  }
  exp_nonpositive(p);
  const Floats delta = splat(gradient.delta[row]);
  for (int i = 0; i < kCount; ++i) {
    const Floats ds = hn::Mul(p[i], hn::Sub(load(gradients + i * kLanes), delta));
    store(p[i], scores + i * kLanes);
    store(product_gradient(tile, ds), gradients + i * kLanes);
  }
}

// Both routines pass over the rows twice, so that the processor overlaps one row's reduction with
// the next row's arithmetic. They take their arguments by value because a vector store may alias
// anything that is behind a reference.

inline void softmax_step(ScoreTile tile, RunningSoftmax running) {
  for (int row = 0; row < tile.rows; ++row) {
    const float max = finish_scores(tile, row);
    if (max > running.max[row]) raise_max(running, row, max);
  }
  const int columns = tile.keys.size();
  for (int row = 0; row < tile.rows; ++row) {
    float* scores = tile.values.row(row);
    // A row that has seen no key must not compute -inf - -inf.
    const Floats max = splat(running.max[row] == -kInfinity ? 0.0F : running.max[row]);
    Floats sum = splat(0.0F);
    int j = 0;
    for (; j + kBatch * kLanes <= columns; j += kBatch * kLanes) {
      exponentiate<kBatch>(scores + j, max, sum);
    }
    for (; j < columns; j += kLanes) exponentiate<1>(scores + j, max, sum);
    running.sum[row] += sum_of(sum);
  }
}

inline void softmax_backward(ScoreTile tile, SoftmaxGradient gradient) {
  for (int row = 0; row < tile.rows; ++row) finish_scores(tile, row);
  const int columns = tile.keys.size();
  for (int row = 0; row < tile.rows; ++row) {
    int j = 0;
    for (; j + kBatch * kLanes <= columns; j += kBatch * kLanes) {
      differentiate<kBatch>(tile, gradient, row, j);
    }
    for (; j < columns; j += kLanes) differentiate<1>(tile, gradient, row, j);
  }
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

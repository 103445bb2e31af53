// From q·k to the score that softmax sees: the scale and the window, for forward and backward
// alike. Any other change has been made by then, in score_mod-inl.h.
#if defined(FULMEN_CPU_SCORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FULMEN_CPU_SCORES_INL_H
#undef FULMEN_CPU_SCORES_INL_H
#else
#define FULMEN_CPU_SCORES_INL_H
#endif

#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fulmen::kernels::cpu::HWY_NAMESPACE {

/// Scores are rounded to fp32 before anything is subtracted from them. Backward then sees the very
/// numbers that made the LSE, which matters when one rounding step of a score is far above 1.
template <bool kMasked>
HWY_INLINE float finish_row(float* values, int columns, Range visible, Floats scale) {
  Floats max = splat(-kInfinity);
#pragma GCC unroll 4
  for (int j = 0; j < columns; j += kLanes) {
    Floats scores = hn::Mul(load(values + j), scale);
    if constexpr (kMasked) {
      const Ints column = hn::Add(hn::Iota(IntTag(), 0), splat(j));
      const auto keep =
          hn::AndNot(hn::Lt(column, splat(visible.begin)), hn::Lt(column, splat(visible.end)));
      scores = hn::IfThenElse(hn::RebindMask(FloatTag(), keep), scores, splat(-kInfinity));
    }
    store(scores, values + j);
    max = hn::Max(max, scores);
  }
  return max_of(max);
}

/// Turns a row of products into scores, in place, and returns the largest. Hidden keys and padding
/// become -inf whatever they held.
HWY_INLINE float finish_scores(const ScoreTile& tile, int row) {
  float* values = tile.values.row(row);
  const int columns = round_up(tile.keys.size(), kLanes);
  const Range visible{tile.visible[row].begin - tile.keys.begin,
                      min(tile.visible[row].end, tile.keys.end) - tile.keys.begin};
  return visible.begin > 0 || visible.end < columns
             ? finish_row<true>(values, columns, visible, splat(tile.scale))
             : finish_row<false>(values, columns, visible, splat(tile.scale));
}

/// From the gradient of scores to the gradient of their products.
HWY_INLINE Floats product_gradient(const ScoreTile& tile, Floats score_gradient) {
  return hn::Mul(score_gradient, splat(tile.scale));
}

}  // namespace fulmen::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

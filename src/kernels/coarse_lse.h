// Rows whose LSE is too large to hold the logarithm of their sum.
//
// Under a bias of -1e9 on all its keys, a row's LSE rounds to that bias, and the backward pass's
// probabilities exp(score - LSE) add up to the number of keys. Every gradient is linear both in a
// row's probabilities and in its dout and dlse. So dividing those two by the probabilities' sum
// makes all gradients right, and no backward kernel needs to know.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/portable.h"

namespace fulmen::kernels {

/// Whether the LSE's rounding shows in fp32 gradients.
FULMEN_HOST_DEVICE bool is_coarse(float lse) {
  return fabsf(lse) >= 256.0F && fabsf(lse) <= FLT_MAX;
}

/// Whether rounding is why a row's probabilities add up to `sum`. They also fall short of 1 when
/// the LSE covers other keys too, as in ring attention.
FULMEN_HOST_DEVICE bool is_rounding_error(float sum, float lse) {
  return is_coarse(lse) && sum > 0.0F && -logf(sum) <= fabsf(lse) * FLT_EPSILON;
}

}  // namespace fulmen::kernels

// Softcap and ALiBi, on a warp's 16 rows of scores.
#pragma once

#include "kernels/cuda/attention/score_mod/head_terms.cuh"

namespace fulmen::kernels::cuda {

template <bool kExact, int kColumns>
FULMEN_DEVICE void take_tanh(Accumulator<kColumns>& scores, float scale) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) scores[i] = softcap_tanh<kExact>(scores[i] * scale);
}

FULMEN_DEVICE float tanh_slope(float tanh) { return fmaf(-tanh, tanh, 1.0F); }

template <typename T, int kColumns, typename Element>
FULMEN_DEVICE void round_each(Operand<T, kColumns>& target, const Element& element) {
#pragma unroll
  for (int i = 0; i < target.kSize; ++i)
    target.pairs[i] = pack_pair<T>(element(2 * i), element(2 * i + 1));
}

/// Turns the tanh of each score into its probability, and makes the gradient of tanh's argument
/// times the cap. centred(i) is dP - delta. Nothing is hidden, and no LSE is huge.
template <typename T, int kColumns, typename Values, typename Centred>
FULMEN_DEVICE void capped_gradients(Operand<T, kColumns>& dscores, Accumulator<kColumns>& scores,
                                    float cap, Values lse, const Centred& centred) {
  round_each(dscores, [&](int i) {
    const float sloped = tanh_slope(scores[i]) * centred(i);
    scores[i] = fast_exp2(fmaf(scores[i], cap * kLog2E, lse(i) * -kLog2E));
    return scores[i] * sloped;
  });
}

/// Scales the scores, and adds ALiBi's term. A lane's two rows meet the same distances 8 columns
/// apart, so they share the arithmetic. With kExact, a term's bits don't depend on the tiling.
template <bool kTransposed, bool kExact, int kColumns>
FULMEN_DEVICE void add_alibi(Accumulator<kColumns>& scores, float scale, const HeadState& head,
                             ScorePlace place) {
  const int lane = lane_index();
  const int own = fragment_row(lane, 0) - fragment_column(lane, 0);
  const int corner = head.origin.near + place.query - place.key;
  const auto start = static_cast<float>((kTransposed ? -corner : corner) + own);
  const float slope = -head.slope;
  const float rest = slope * head.origin.beyond;
  const auto add = [&](const auto& term) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int step = fragment_row(0, fragment_half(i)) - fragment_column(0, i);
      scores[i] = fmaf(scores[i], scale, term(static_cast<float>(step)));
    }
  };
  if (kExact || any_lane(abs(corner) < 2 * kColumns)) {
    add([&](float step) { return fmaf(fabsf(start + step), slope, rest); });
  } else {
    // Away from the diagonal the distance is linear.
    const float signed_slope = start < 0 ? -slope : slope;
    const float base = fmaf(start, signed_slope, rest);
    add([&](float step) { return fmaf(step, signed_slope, base); });
  }
}

}  // namespace fulmen::kernels::cuda

// The backward pass's softmax: probabilities from the saved LSE, and the gradient of the scores.
#pragma once

#include "kernels/cuda/attention/padded_rows.h"
#include "kernels/cuda/attention/softmax.cuh"

namespace fulmen::kernels::cuda {

/// One value for each of the lane's two rows of a fragment.
struct RowValues {
  float values[2];

  FULMEN_DEVICE float operator()(int i) const { return values[fragment_half(i)]; }
};

/// One value for each column of a fragment, in shared memory in lane_order.
struct ColumnValues {
  const float* values;

  FULMEN_DEVICE float operator()(int i) const {
    const float4 four = reinterpret_cast<const float4*>(values)[i / 8 * 4 + lane_index() % 4];
    const float parts[] = {four.x, four.y, four.z, four.w};
    return parts[fragment_slot(i) % 4];
  }
};

/// An LSE of +inf stands for a row with no probabilities at all.
FULMEN_DEVICE bool is_huge(float lse) { return fabsf(lse) >= kHugeScore && lse != kInfinity; }

/// For the whole warp.
template <int kCount>
FULMEN_DEVICE bool any_huge(const float* lse) {
  bool huge = false;
#pragma unroll
  for (int i = 0; i < kCount; i += 32) huge |= is_huge(lse[i + lane_index()]);
  return any_lane(huge);
}

/// The statistics of a warp's 16 queries.
struct RowStatistics {
  RowValues lse, delta;

  /// `start` is the padded row of the sequence's first query, and `first` counts from there.
  FULMEN_DEVICE void read(const QueryStatistics& all, std::int64_t start, int first, int q_len) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + fragment_row(lane_index(), half);
      const bool exists = row >= 0 && row < q_len;
      lse.values[half] = exists ? all.lse[start + lane_order(row)] : kInfinity;
      delta.values[half] = exists ? all.delta[start + lane_order(row)] : 0.0F;
    }
  }

  FULMEN_DEVICE bool any_huge() const {
    return any_lane(is_huge(lse.values[0]) || is_huge(lse.values[1]));
  }
};

/// Of eight elements each: a part of delta.
template <typename T>
FULMEN_DEVICE float dot_of_chunks(uint4 left, uint4 right) {
  const auto dot = [](std::uint32_t a, std::uint32_t b) {
    const float2 x = unpack_pair<T>(a);
    const float2 y = unpack_pair<T>(b);
    return x.x * y.x + x.y * y.y;
  };
  return dot(left.x, right.x) + dot(left.y, right.y) + dot(left.z, right.z) + dot(left.w, right.w);
}

/// Turns unscaled scores into probabilities, where no LSE is huge and nothing is hidden.
template <int kColumns, typename Values>
FULMEN_DEVICE void recompute_probs(Accumulator<kColumns>& scores, float scale, Values lse) {
  const float scale_log2 = scale * kLog2E;
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    scores[i] = fast_exp2(fmaf(scores[i], scale_log2, lse(i) * -kLog2E));
  }
}

/// Turns final scores (scaled, and -inf where hidden) into probabilities.
template <int kColumns, typename Values>
FULMEN_DEVICE void recompute_final_probs(Accumulator<kColumns>& scores, Values lse) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) scores[i] = fast_exp2((scores[i] - lse(i)) * kLog2E);
}

template <int kColumns>
FULMEN_DEVICE float2 pair_of(const Accumulator<kColumns>& tile, int pair) {
  return {tile[2 * pair], tile[2 * pair + 1]};
}

template <typename T, int kColumns>
FULMEN_DEVICE float2 pair_of(const Operand<T, kColumns>& tile, int pair) {
  return unpack_pair<T>(tile.pairs[pair]);
}

/// dS = P (dP - delta), where delta is the row's sum of P dP, less the LSE's gradient.
template <typename T, int kColumns, typename Probs, typename Values>
FULMEN_DEVICE void score_gradients(Operand<T, kColumns>& dscores, const Probs& probs,
                                   const Accumulator<kColumns>& dprobs, Values delta) {
#pragma unroll
  for (int i = 0; i < dscores.kSize; ++i) {
    const float2 weight = pair_of(probs, i);
    dscores.pairs[i] = pack_pair<T>(weight.x * (dprobs[2 * i] - delta(2 * i)),
                                    weight.y * (dprobs[2 * i + 1] - delta(2 * i + 1)));
  }
}

}  // namespace fulmen::kernels::cuda

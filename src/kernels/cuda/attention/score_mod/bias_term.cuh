// A warp's 16 rows of one term of the sum in bias_sums.h.
#pragma once

#include "kernels/cuda/attention/score_mod/bias_sums.h"
#include "kernels/cuda/attention/score_mod/score_mod.cuh"

namespace fulmen::kernels::cuda {

/// Tiles are kSide by kSide. kExact keeps fp32's accuracy.
template <int kSide, bool kExact>
class BiasTerm {
 public:
  using Hook = ScoreChanges<kSide, false, ScoreClass::kAll, kExact>;
  using Scores = Accumulator<kSide>;

  /// Whether any query of the tile sees any of its keys.
  static FULMEN_DEVICE bool exists(const Sequence& sequence, int query, int key) {
    return HeldView<false>(sequence, {query, query + kSide}).meets(key, kSide);
  }

  /// Starts to read what the warp needs besides the products. `query` is its first.
  FULMEN_DEVICE BiasTerm(const BiasArguments& arguments, Hook& hook, int batch, int head, int query,
                         int key)
      : variant_(arguments.variant),
        hook_(hook),
        sequence_(sequence_at(arguments.problem, batch)),
        place_{query, key, variant_.has_mask() ? StepMask::kBlocks : StepMask::kNone} {
    hook.open(arguments.problem, variant_, sequence_, batch, head);
    hook.fetch(variant_, place_);
    const PaddedRows& padded = arguments.statistics.rows;
    rows_.read(arguments.statistics,
               padded.start(head, padded.first_block(arguments.problem, sequence_, batch)), query,
               sequence_.q_len);
  }

  /// Turns Q K^T into weights.
  FULMEN_DEVICE void weigh(Scores& scores) {
    hook_.recompute(
        variant_, scores, place_, rows_.lse,
        [&](Scores& tile) { hide_unseen_keys(tile, sequence_, place_.query, place_.key); },
        [](int, float) {});
    dropped_ = hook_.dropped(variant_, place_);
  }

  /// `dweights` is dO V^T.
  FULMEN_DEVICE void add_to(Scores& sums, const Scores& weights, Scores& dweights) const {
    hook_.centre(variant_, dweights, dropped_, rows_.delta);
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) {
      if (weights[i] != 0.0F) sums[i] = fmaf(weights[i], dweights[i], sums[i]);
    }
  }

 private:
  const AttentionVariant& variant_;
  Hook& hook_;
  Sequence sequence_;
  ScorePlace place_;
  RowStatistics rows_;
  typename Hook::Dropped dropped_;
};

}  // namespace fulmen::kernels::cuda

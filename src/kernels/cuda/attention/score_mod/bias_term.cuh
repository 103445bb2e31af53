// A warp's 16 rows of one term of the sum in bias_sums.h.
#pragma once

#include "kernels/cuda/attention/score_mod/bias_sums.h"
#include "kernels/cuda/attention/score_mod/score_mod.cuh"

namespace fulmen::kernels::cuda {

/// Tiles are kSide by kSide. kExact keeps fp32's accuracy.
template <int kSide, bool kExact>
class BiasTerm {
 public:
  using Mod = ScoreMod<kSide, false, ScoreClass::kAll, kExact>;
  using Scores = Accumulator<kSide>;

  /// Whether any query of the tile sees any of its keys.
  static FULMEN_DEVICE bool exists(const Sequence& sequence, int query, int key) {
    return HeldView<false>(sequence, {query, query + kSide}).meets(key, kSide);
  }

  /// Starts to read what the warp needs besides the products. `query` is its first.
  FULMEN_DEVICE BiasTerm(const BiasArguments& arguments, Mod& mod, int batch, int head, int query,
                         int key)
      : mod_params_(arguments.mod_params),
        mod_(mod),
        sequence_(sequence_at(arguments.problem, batch)),
        place_{query, key, mod_params_.has_mask() ? StepMask::kBlocks : StepMask::kNone} {
    mod.open(arguments.problem, mod_params_, sequence_, batch, head);
    mod.fetch(mod_params_, place_);
    const PaddedRows& padded = arguments.statistics.rows;
    rows_.read(arguments.statistics,
               padded.start(head, padded.first_block(arguments.problem, sequence_, batch)), query,
               sequence_.q_len);
  }

  /// Turns Q K^T into probabilities.
  FULMEN_DEVICE void to_probs(Scores& scores) {
    mod_.recompute(
        mod_params_, scores, place_, rows_.lse,
        [&](Scores& tile) { hide_unseen_keys(tile, sequence_, place_.query, place_.key); },
        [](int, float) {});
    dropped_ = mod_.dropped(mod_params_, place_);
  }

  /// `dprobs` is dO V^T.
  FULMEN_DEVICE void add_to(Scores& sums, const Scores& probs, Scores& dprobs) const {
    mod_.centre(mod_params_, dprobs, dropped_, rows_.delta);
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) {
      if (probs[i] != 0.0F) sums[i] = fmaf(probs[i], dprobs[i], sums[i]);
    }
  }

 private:
  const ScoreModParams& mod_params_;
  Mod& mod_;
  Sequence sequence_;
  ScorePlace place_;
  RowStatistics rows_;
  typename Mod::Dropped dropped_;
};

}  // namespace fulmen::kernels::cuda

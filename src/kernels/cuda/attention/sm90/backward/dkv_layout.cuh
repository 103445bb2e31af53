// What the warps of the dk and dv kernel share: its arguments and its shared memory.
#pragma once

#include "kernels/cuda/attention/sm90/backward/config.h"
#include "kernels/cuda/attention/sm90/backward/dropout.cuh"
#include "kernels/cuda/attention/sm90/q_block_iterator.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/device/sm90/tma.cuh"

namespace fulmen::kernels::sm90 {

template <bool kScoreMod>
using KeyWorkFor = std::conditional_t<kScoreMod, ModKeyWork, KeyWork>;

template <bool kScoreMod>
struct DkvArguments {
  CUtensorMap q, dout, k, v;
  KeyWorkFor<kScoreMod> work;
  cuda::QueryStatistics statistics;
  float* dq_sums;
  cuda::RowSink dk, dv;
  cuda::SingleOption single_option;
  DropoutPlan dropout;
};

/// A warp's 16 rows of one block's dq on their way to the sums. Those are kept in register order,
/// 16 rows at a time, so that every access is a run of 16-byte words.
template <int kColumns>
struct DqPart {
  float4 words[kColumns / 8][32];

  FULMEN_DEVICE void add(const Accumulator<kColumns>& dq, float* sums) {
    wait_stores_read();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < dq.kSize; i += 4) {
      words[i / 4][cuda::lane_index()] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    }
    fence_shared_for_async();
    __syncwarp();
    if (cuda::lane_index() == 0) add_floats(sums, words, sizeof words);
  }
};

/// The ring of Q blocks with their LSEs, or that of dO blocks with their deltas.
template <typename Block, int kStages>
struct QueryRing {
  Block (&blocks)[kStages];
  float (&statistics)[kStages][Block::kRows];
  Pipeline<kStages>& pipeline;
};

template <typename T, BackwardConfig kConfig>
struct DkvShared {
  static constexpr DkvConfig kDkv = kConfig.dkv;
  static constexpr bool kGradients = kDkv.split == DkvSplit::kGradients;
  static constexpr int kWarps = 8;
  static constexpr int kDqWarps = kDkv.has_dq_warpgroup() ? 4 : 0;
  static constexpr int kHandovers = 2;
  using Tile = typename KeyWorkFor<has_score_mod(kConfig.scores)>::Tile;
  using Queue = TileQueue<Tile>;
  using Iterator =
      std::conditional_t<has_score_mod(kConfig.scores), ModQBlockIterator<kDkv.queries>,
                         QBlockIterator<kDkv.queries>>;
  using Keys = SharedTile<T, kDkv.keys(), kConfig.head_dim>;
  using Block = SharedTile<T, kDkv.queries, kConfig.head_dim>;

  Keys k[kDkv.k_stages];
  Keys v[kDkv.v_stages];
  Block q[kDkv.q_stages];
  Block dout[kDkv.do_stages];
  Optional<kDkv.with_dq(), SharedTile<T, kDkv.keys(), kDkv.queries>[kDkv.dscore_stages]> dscores;
  Optional<kDkv.with_dq(),
           std::conditional_t<kDqWarps == 0, DqPart<64>[kWarps], DqPart<kConfig.head_dim>[4]>>
      dq_parts;
  /// P on its way from one role to the other, in register order.
  Optional<kGradients, uint4[kHandovers][kDkv.queries / 16][kWarpgroup]> probs;
  alignas(16) float lse[kDkv.q_stages][kDkv.queries];
  alignas(16) float delta[kDkv.do_stages][kDkv.queries];
  /// The role that has dP needs no scores, and so no window.
  Optional<has_score_mod(kConfig.scores),
           cuda::ScoreMod<kDkv.queries, true, kConfig.scores>[kGradients ? 4 : kWarps]>
      mod;
  Optional<has_score_mod(kConfig.scores) && kGradients,
           cuda::HeadTerms<kDkv.queries, true, kConfig.scores>[4]>
      terms;

  Queue queue;
  Pipeline<kDkv.k_stages> k_pipeline;
  Pipeline<kDkv.v_stages> v_pipeline;
  Pipeline<kDkv.q_stages> q_pipeline;
  Pipeline<kDkv.do_stages> do_pipeline;
  Pipeline<kHandovers> prob_pipeline;
  Pipeline<kDkv.dscore_stages> dscore_pipeline;
  Optional<kConfig.drops, DrawnCells<kDkv.queries>[2]> cells;

  FULMEN_DEVICE QueryRing<Block, kDkv.q_stages> q_ring() { return {q, lse, q_pipeline}; }
  FULMEN_DEVICE QueryRing<Block, kDkv.do_stages> do_ring() { return {dout, delta, do_pipeline}; }

  FULMEN_DEVICE void init_barriers() {
    // With dropout, one thread loads both rings and two warps draw.
    queue.pipeline.init(1,
                        arrivals_of(kWarps + kDqWarps) + (kConfig.drops ? 1 + arrivals_of(2) : 2));
    if constexpr (kConfig.drops) {
      for (auto& group : cells) group.init_barriers();
    }
    k_pipeline.init(1, arrivals_of(kGradients ? 4 : kWarps + kDqWarps));
    v_pipeline.init(1, arrivals_of(kGradients ? 4 : kWarps));
    q_pipeline.init(1, arrivals_of(kWarps));
    do_pipeline.init(1, arrivals_of(kWarps));
    if (kDqWarps > 0) dscore_pipeline.init(arrivals_of(kWarps), arrivals_of(kDqWarps));
    prob_pipeline.init(arrivals_of(4), arrivals_of(4));
  }
};

/// What multiplies a tile's finished gradients.
FULMEN_DEVICE cuda::ResultFactors factors_of(const KeyWork& work, const KeyPlace&) {
  return {1.0F, work.problem().scale};
}
FULMEN_DEVICE cuda::ResultFactors factors_of(const ModKeyWork& work, const KeyPlace& tile) {
  return cuda::ResultFactors::of(work.problem(), work.mod_params, tile.index, tile.kv_head);
}

/// Stores a warp's 16 keys of a gradient, and clears it.
template <typename T, int kHeadDim>
FULMEN_DEVICE void store_key_gradient(Accumulator<kHeadDim>& gradient, const cuda::RowSink& sink,
                                      const KeyPlace& tile, int first) {
  const Sequence& sequence = tile.sequence;
  const int key = tile.key + first;
  cuda::store_rows<T>(
      gradient, sink,
      {sequence.batch, sequence.k_start + key, tile.result_head, sequence.k_len - key});
  gradient.clear();
}

}  // namespace fulmen::kernels::sm90

// What the warps of the dk and dv kernel share: arguments, shared memory, and the walk over
// queries.
#pragma once

#include "kernels/cuda/common/recompute.cuh"
#include "kernels/cuda/common/store_rows.cuh"
#include "kernels/cuda/sm90/backward_config.h"
#include "kernels/cuda/sm90/key_tiles.h"
#include "kernels/cuda/sm90/tile_queue.cuh"
#include "kernels/cuda/sm90/tma.cuh"

namespace fulmen::kernels::sm90 {

using KeyQueue = TileQueue<KeyTile>;

struct DkvArguments {
  CUtensorMap q, dout, k, v;
  KeyTiles tiles;
  cuda::StaticSchedule schedule;  ///< Used when there is no plan.
  cuda::Plan* plan;
  cuda::QueryStatistics statistics;
  float* dq_sums;
  cuda::RowSink dk, dv;
};

/// A warp's 16 x 64 part of one block's dq sums. It stays in register order, in shared and in
/// global memory, so that every access is a run of 16-byte words.
struct DqPart {
  static constexpr int kColumns = 64;
  float4 words[kColumns / 8][32];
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
  static constexpr bool kRoles = kDkv.team == DkvTeam::kRoles;
  static constexpr int kWarps = 8;
  static constexpr int kHandovers = 2;
  using Keys = SharedTile<T, kDkv.keys(), kConfig.head_dim>;
  using Block = SharedTile<T, kDkv.queries, kConfig.head_dim>;

  Keys k[kDkv.k_stages];
  Keys v[kDkv.v_stages];
  Block q[kDkv.q_stages];
  Block dout[kDkv.do_stages];
  Optional<kDkv.with_dq(), SharedTile<T, kDkv.keys(), kDkv.queries>> dscores;
  Optional<kDkv.with_dq(), DqPart[kWarps]> dq_parts;
  /// P on its way from one role to the other, in register order.
  Optional<kRoles, uint4[kHandovers][kDkv.queries / 16][kWarpgroup]> weights;
  alignas(16) float lse[kDkv.q_stages][kDkv.queries];
  alignas(16) float delta[kDkv.do_stages][kDkv.queries];

  KeyQueue queue;
  Pipeline<kDkv.k_stages> k_pipeline;
  Pipeline<kDkv.v_stages> v_pipeline;
  Pipeline<kDkv.q_stages> q_pipeline;
  Pipeline<kDkv.do_stages> do_pipeline;
  Pipeline<kHandovers> weight_pipeline;

  FULMEN_DEVICE QueryRing<Block, kDkv.q_stages> q_ring() { return {q, lse, q_pipeline}; }
  FULMEN_DEVICE QueryRing<Block, kDkv.do_stages> do_ring() { return {dout, delta, do_pipeline}; }

  FULMEN_DEVICE void init_barriers() {
    queue.pipeline.init(1, arrivals_of(kWarps) + 2);
    k_pipeline.init(1, arrivals_of(kRoles ? 4 : kWarps));
    v_pipeline.init(1, arrivals_of(kRoles ? 4 : kWarps));
    q_pipeline.init(1, arrivals_of(kWarps));
    do_pipeline.init(1, arrivals_of(kWarps));
    weight_pipeline.init(arrivals_of(4), arrivals_of(4));
  }
};

/// A consumer warp's way through a tile's steps. Scores are transposed here: keys by queries.
template <int kQueries>
class QueryWalk {
 public:
  /// `first` is the warp's first key in the tile. Returns false when the tile ends the work.
  FULMEN_DEVICE bool open(const KeyTile& tile, int first) {
    const Range keys{tile.key + first, tile.key + first + 16};
    const Range all = tile.sequence.queries_seeing_all(keys);
    seeing_all_ = {cuda::uniform(all.begin),
                   cuda::uniform(keys.end > tile.sequence.k_len ? 0 : all.end)};
    const QuerySteps& steps = tile.steps;
    steps_ = {cuda::uniform(steps.left),
              cuda::uniform(steps.head),
              cuda::uniform(steps.block),
              {cuda::uniform(steps.heads.begin), cuda::uniform(steps.heads.end)},
              cuda::uniform(steps.direction)};
    return steps_.left > 0;
  }

  FULMEN_DEVICE const QuerySteps& steps() const { return steps_; }
  FULMEN_DEVICE bool last() const { return steps_.left == 1; }
  FULMEN_DEVICE void advance() { steps_.advance(); }

  /// Whether this step needs the slow way to its weights.
  FULMEN_DEVICE bool needs_care(const float (&lse)[kQueries]) const {
    bool huge = false;
#pragma unroll
    for (int i = 0; i < kQueries; i += 32) huge |= cuda::is_huge(lse[i + cuda::lane_index()]);
    return cuda::any_lane(huge) || row() < seeing_all_.begin || row() + kQueries > seeing_all_.end;
  }

  /// Turns raw products into weights.
  FULMEN_DEVICE void weigh(Accumulator<kQueries>& scores, const KeyTile& tile, int first,
                           float scale, const float* lse, bool careful) const {
    if (!careful) {
      cuda::recompute_weights(scores, scale, cuda::ColumnValues{lse});
    } else {
      Range kept[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = tile.key + first + cuda::fragment_row(cuda::lane_index(), half);
        const Range queries = tile.sequence.queries_seeing_any({key, key + 1});
        kept[half] = {queries.begin - row(), key < tile.sequence.k_len ? queries.end - row() : 0};
      }
      cuda::finalise_scores(scores, scale);
      scores.keep_columns(kept, -cuda::kInfinity);
      cuda::recompute_final_weights(scores, cuda::ColumnValues{lse});
    }
  }

 private:
  FULMEN_DEVICE int row() const { return steps_.block * kQueries; }

  QuerySteps steps_;
  Range seeing_all_;  ///< The queries that see all of the warp's keys.
};

/// Stores a warp's 16 keys of a gradient, and clears it.
template <typename T, int kHeadDim>
FULMEN_DEVICE void store_key_gradient(Accumulator<kHeadDim>& gradient, const cuda::RowSink& sink,
                                      const KeyTile& tile, int first) {
  const Sequence& sequence = tile.sequence;
  const int key = tile.key + first;
  cuda::store_rows<T>(
      gradient, sink,
      {sequence.batch, sequence.k_start + key, tile.result_head, sequence.k_len - key});
  gradient.clear();
}

}  // namespace fulmen::kernels::sm90

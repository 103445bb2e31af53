// Attention forward with mma.sync: FlashAttention-2, with the softmax of attention/softmax.cuh.
//
// Algorithm. A block takes one tile of queries, and each warp one or two slabs of 16 of them. For
// each step down the keys it computes S = Q K^T, turns that into P, and adds P V. Where there is
// room for two blocks on a multiprocessor, one's softmax runs beside the other's products.
//
// Shared memory. Q; one or two stages of K and of V; in a score_mod build, each warp's score
// modifier.
//
// Barriers. The block's, after a wait for the copies. With two stages there is one for each step.
// With one there are two: V is loaded while K is in use, and the next K while V is.
#pragma once

#include "kernels/cuda/attention/score_mod/score_mod.cuh"
#include "kernels/cuda/attention/sm80/config.h"
#include "kernels/cuda/attention/sm80/copy_rows.cuh"
#include "kernels/cuda/attention/sm80/launchers.h"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/tile_grid.h"

namespace fulmen::kernels::sm80 {

struct ForwardArguments {
  cuda::TileGrid grid;
  ScoreModParams mod_params;
  HeadTensor q, k, v;
  cuda::RowSink out;
  RowTensor lse;
};

template <typename T, ForwardConfig kConfig>
struct ForwardTiles {
  SharedTile<T, kConfig.rows(), kConfig.head_dim> q;
  SharedTile<T, kConfig.keys, kConfig.head_dim> k[kConfig.stages], v[kConfig.stages];
};

template <typename T, ForwardConfig kConfig>
struct TilesAndMods : ForwardTiles<T, kConfig> {
  cuda::ScoreMod<kConfig.keys> mod[kConfig.warps];
};

/// Some plain builds' tiles fill a Turing card's shared memory to the byte.
template <typename T, ForwardConfig kConfig>
using ForwardShared =
    std::conditional_t<kConfig.score_mod, TilesAndMods<T, kConfig>, ForwardTiles<T, kConfig>>;

template <typename T, ForwardConfig kConfig>
class ForwardBlock {
 public:
  FULMEN_DEVICE ForwardBlock(const ForwardArguments& arguments, const cuda::GridTile& tile)
      : arguments_(arguments),
        problem_(arguments.grid.problem()),
        mod_params_(arguments.mod_params),
        tile_(tile),
        shared_(dynamic_shared<ForwardShared<T, kConfig>>()),
        warp_(cuda::uniform(static_cast<int>(threadIdx.x / 32))),
        keys_(Rows::template of<true>(arguments.k, tile.sequence, tile.kv_head, problem_.head_dim)),
        values_(Rows::template of<true>(arguments.v, tile.sequence, tile.kv_head,
                                        mod_params_.value_dim)) {}

  FULMEN_DEVICE void run() {
    clear(output_);
    cuda::Step step = tile_.steps;
    if (step.left > 0) start(step);
#pragma unroll 1
    for (int stage = 0; step.left > 0; stage = (stage + 1) % kConfig.stages) {
      const cuda::Step next = after(step);
      meet();
      if (kConfig.stages == 1) {
        copy_rows<kThreads>(shared_.v[0], values_.from(step.first));
      } else if (next.left > 0) {
        load_step(next, stage ^ 1);
      }
      const bool seen = view(0, kSlabs).meets(step.first, kKeys);
      Accumulator<kKeys> scores[kSlabs];
      float scale = problem_.scale;
      if (seen) {
        multiply_keys(scores, stage);
        if constexpr (kConfig.score_mod) scale = mod().apply(mod_params_, scores[0], place(step));
      }
      if (kConfig.stages == 1) {
        meet();
        if (next.left > 0) load_step(next, 0);
      }
      if (seen) add_values(scores, scale, step, stage);
      step = next;
    }
    store();
  }

 private:
  using Rows = cuda::HeadRows<T>;
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kSlabs = kConfig.slabs;
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kHeadDim = kConfig.head_dim;
  static_assert(!kConfig.score_mod || (kSlabs == 1 && kConfig.stages == 1));

  static FULMEN_DEVICE void meet() {
    cuda::wait_for_all_chunks();
    __syncthreads();
  }

  FULMEN_DEVICE cuda::Step after(const cuda::Step& step) const {
    return kConfig.score_mod ? tile_.steps.after(step)
                             : cuda::Step{step.left - 1, step.first - kKeys};
  }

  FULMEN_DEVICE int row(int slab) const { return tile_.row + 16 * (kSlabs * warp_ + slab); }
  FULMEN_DEVICE cuda::HeldView<false> view(int slab, int slabs = 1) const {
    return {tile_.sequence, {row(slab), row(slab + slabs)}};
  }
  FULMEN_DEVICE auto& mod() const { return shared_.mod[warp_]; }
  FULMEN_DEVICE cuda::ScorePlace place(const cuda::Step& step) const {
    return cuda::place_in<false>(step, row(0));
  }
  FULMEN_DEVICE auto own_queries() const { return rows_of(shared_.q, 16 * kSlabs * warp_); }

  FULMEN_DEVICE void start(const cuda::Step& step) {
    const Rows queries = Rows::template of<false>(arguments_.q, tile_.sequence, tile_.result_head,
                                                  problem_.head_dim);
    copy_rows<kThreads>(shared_.q, queries.from(tile_.row));
    if constexpr (kConfig.score_mod) {
      mod().open(problem_, mod_params_, tile_.sequence, tile_.index, tile_.result_head);
    }
    load_step(step, 0);
    if constexpr (kConfig.holds_queries) {
      meet();
      queries_.read(own_queries());
    }
  }

  FULMEN_DEVICE void load_step(const cuda::Step& step, int stage) {
    copy_rows<kThreads>(shared_.k[stage], keys_.from(step.first));
    if (kConfig.stages > 1) copy_rows<kThreads>(shared_.v[stage], values_.from(step.first));
    if constexpr (kConfig.score_mod) mod().fetch(mod_params_, place(step));
  }

  FULMEN_DEVICE void multiply_keys(Accumulator<kKeys> (&scores)[kSlabs], int stage) const {
    clear(scores);
    if constexpr (kConfig.holds_queries) {
      multiply<kHeadDim>(scores, queries_, rows_of(shared_.k[stage]));
    } else {
      multiply<kHeadDim>(scores, own_queries(), rows_of(shared_.k[stage]));
    }
  }

  FULMEN_DEVICE void add_values(Accumulator<kKeys> (&scores)[kSlabs], float scale,
                                const cuda::Step& step, int stage) {
    HeldRows<T, kSlabs, kKeys> probs;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const bool whole = view(slab).meets_all(step.first, kKeys);
      if (started_ && whole &&
          softmax_[slab].try_probs(scores[slab], scale * cuda::kLog2E, probs.slabs[slab])) {
        continue;
      }
      cuda::finalise_scores(scores[slab], scale);
      if (!whole) cuda::hide_unseen_keys(scores[slab], tile_.sequence, row(slab), step.first);
      softmax_[slab].rebase(scores[slab], probs.slabs[slab], output_[slab]);
    }
    started_ = true;
    if constexpr (kConfig.score_mod) mod().drop(mod_params_, probs.slabs[0], place(step));
    multiply<kKeys>(output_, probs, columns_of(shared_.v[stage]));
  }

  FULMEN_DEVICE void store() {
    const Sequence& sequence = tile_.sequence;
    const float sink = cuda::sink_of(mod_params_.sinks, problem_, tile_.index, tile_.result_head);
    const float of_head =
        kConfig.score_mod
            ? cuda::ResultFactors::of(problem_, mod_params_, tile_.index, tile_.kv_head).values
            : 1.0F;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float factor[2], lse[2];
      softmax_[slab].finish(factor, lse);
      cuda::add_sink(sink, factor, lse);
      output_[slab].scale_rows({factor[0] * of_head, factor[1] * of_head});
      const cuda::RowPlace place{sequence.batch, sequence.q_start + row(slab), tile_.result_head,
                                 sequence.q_len - row(slab)};
      cuda::store_rows<T>(output_[slab], arguments_.out, place);
      cuda::store_lse(lse, arguments_.lse, place);
    }
  }

  const ForwardArguments& arguments_;
  const AttentionProblem& problem_;
  const ScoreModParams& mod_params_;
  const cuda::GridTile& tile_;
  ForwardShared<T, kConfig>& shared_;
  int warp_;
  Rows keys_, values_;

  cuda::Optional<kConfig.holds_queries, HeldRows<T, kSlabs, kHeadDim>> queries_;
  Accumulator<kHeadDim> output_[kSlabs];
  cuda::OnlineSoftmax softmax_[kSlabs];
  bool started_ = false;  ///< Whether the softmax has a reference.
};

/// The configuration comes as Named::kConfig because nvcc can't take a struct value here.
template <typename T, typename Named>
__global__ void __launch_bounds__(32 * Named::kConfig.warps, Named::kConfig.blocks)
    forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  if constexpr (has_products<T>()) {
    const cuda::GridTile tile = arguments.grid.at<false>(static_cast<int>(blockIdx.x));
    if (tile.index >= 0) ForwardBlock<T, Named::kConfig>(arguments, tile).run();
  }
}

template <int kHeadDim, bool kScoreMod, bool kLongSteps>
struct ForwardFor {
  static constexpr ForwardConfig kConfig = forward_config(kHeadDim, kScoreMod, kLongSteps);
};

template <typename T, typename Named>
void launch_forward_as(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                       const cuda::Launch& launch) {
  constexpr ForwardConfig kConfig = Named::kConfig;
  constexpr int kBytes = sizeof(ForwardShared<T, kConfig>);
  require_shared(launch, kBytes, "attention", "this head dim, with these options,");
  const ForwardArguments arguments{
      {params.problem, mod_params, kConfig.cut(), params.workspace, launch},
      mod_params,
      params.q,
      params.k,
      params.v,
      {params.out, mod_params.value_dim},
      params.lse};
  cuda::launch_kernel<forward_kernel<T, Named>>(
      arguments, {arguments.grid.size(), 32 * kConfig.warps, kBytes}, launch, "attention");
}

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch) {
  constexpr bool kScoreMod = has_score_mod(kClass);
  if constexpr (has_two_step_sizes(kHeadDim) && !kScoreMod) {
    if (takes_long_steps(kHeadDim, launch)) {
      return launch_forward_as<T, ForwardFor<kHeadDim, kScoreMod, true>>(params, mod_params,
                                                                         launch);
    }
  }
  launch_forward_as<T, ForwardFor<kHeadDim, kScoreMod, false>>(params, mod_params, launch);
}

}  // namespace fulmen::kernels::sm80

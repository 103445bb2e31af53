// Attention backward with mma.sync.
//
// Algorithm. A block holds a tile of keys with their values, and steps through the blocks of Q and
// dO that see them, for every head of their group:
//
//   S^T = K Q^T and dP^T = V dO^T  ->  P^T and dS^T  ->  dV += P^T dO and dK += dS^T Q
//
// It also adds dS K to fp32 sums of dq, by atomics. In the deterministic mode it doesn't, and the
// same kernel runs once more with the sides exchanged: it holds Q and dO, and sums only dq.
//
// Shared memory. The held rows; one or two stages of streamed rows, with their LSEs and deltas;
// dS^T; P^T, unless it stays in registers; in a score_mod build, each warp's score modifier.
//
// Barriers. The block's: when a step's rows have landed, when P^T and dS^T are written, and with
// one stage, when it is free for the next copies, which then run during the product for dq.
#pragma once

#include "kernels/cuda/attention/score_mod/score_mod.cuh"
#include "kernels/cuda/attention/sm80/config.h"
#include "kernels/cuda/attention/sm80/copy_rows.cuh"
#include "kernels/cuda/attention/sm80/launchers.h"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/tile_grid.h"

namespace fulmen::kernels::sm80 {

/// Pairs are in the order of the products: for S, then for dP.
struct BackwardArguments {
  cuda::TileGrid grid;
  ScoreModParams mod_params;
  HeadTensor held[2], streamed[2];
  cuda::QueryStatistics statistics;
  cuda::RowSink results[2];  ///< dk and dv, or dq.
  /// Null in the deterministic mode. Each 16 padded rows lie in register order: register i of a
  /// lane is at 32 i + lane, so that a warp's atomic fills whole sectors.
  float* dq_sums;
};

template <typename T, BackwardConfig kConfig>
struct BackwardShared {
  static constexpr bool kKeys = kConfig.holds_keys();
  using Square = SharedTile<T, kConfig.held, kConfig.step>;

  SharedTile<T, kConfig.held, kConfig.head_dim> held[2];
  SharedTile<T, kConfig.step, kConfig.head_dim> streamed[kConfig.stages][2];
  cuda::Optional<kKeys, Square> dscores;
  cuda::Optional<!kConfig.direct(), Square> probs;
  alignas(16) float statistics[kConfig.stages][2][kConfig.step];  ///< LSEs, and deltas.
  cuda::Optional<kConfig.score_mod, cuda::ScoreMod<kConfig.scores.columns, kKeys>[kConfig.warps]>
      mod;
};

/// Where a warp's Share lies in a product that has kRows. Warps fill the rows first.
template <int kRows, int kWarps, Share kShare>
struct WarpPlace {
  static constexpr int kDown = kRows / (16 * kShare.slabs);
  /// The columns that all warps cover at once.
  static constexpr int kAcross = kWarps / kDown * kShare.columns;
  int row, column;

  FULMEN_DEVICE explicit WarpPlace(int warp)
      : row(warp % kDown * 16 * kShare.slabs),
        column(kDown == kWarps ? 0 : warp / kDown * kShare.columns) {}
};

template <typename T, BackwardConfig kConfig>
class BackwardBlock {
 public:
  FULMEN_DEVICE BackwardBlock(const BackwardArguments& arguments, const cuda::GridTile& tile)
      : arguments_(arguments),
        problem_(arguments.grid.problem()),
        mod_params_(arguments.mod_params),
        tile_(tile),
        shared_(dynamic_shared<BackwardShared<T, kConfig>>()),
        warp_(cuda::uniform(static_cast<int>(threadIdx.x / 32))),
        first_block_(arguments.statistics.rows.first_block(problem_, tile.sequence, tile.index)) {}

  FULMEN_DEVICE void run() {
#pragma unroll
    for (auto& gradient : gradients_) clear(gradient);
    cuda::Step step = tile_.steps;
    if (step.left > 0) start(step);
    const bool adds_dq = kKeys && arguments_.dq_sums != nullptr;
#pragma unroll 1
    for (int stage = 0; step.left > 0; stage = (stage + 1) % kConfig.stages) {
      const cuda::Step next = tile_.steps.after<kConfig.score_mod>(step);
      cuda::wait_for_all_chunks();
      __syncthreads();
      // With eight warps, two share a scheduler. One loads first and the other last, so that each
      // has the tensor core while the other does its arithmetic.
      const bool loads = kConfig.stages > 1 && next.left > 0;
      const bool late = kConfig.warps == 8 && warp_ >= 4;
      if (loads && !late) load_step(next, stage ^ 1);
#pragma unroll
      for (int column = 0; column < kStep; column += Scorer::kAcross) {
        if (scores_at(column)) score(step, stage, column + Scorer(warp_).column, adds_dq);
      }
      if (loads && late) load_step(next, stage ^ 1);
      if (next.left > 0) enter(next, next.head != step.head);
      if constexpr (!kConfig.direct()) {
        __syncthreads();
        const int row = Summer(warp_).row;
        add_gradients<kStep>(rows_of(shared_.dscores, row), rows_of(shared_.probs, row), stage, 0);
      }
      if (kConfig.stages == 1 || (kConfig.direct() && adds_dq)) __syncthreads();
      if (kConfig.stages == 1 && next.left > 0) load_step(next, 0);
      if constexpr (kKeys) {
        if (adds_dq) add_to_dq(step);
      }
      step = next;
    }
    store();
  }

 private:
  using Rows = cuda::HeadRows<T>;
  using Scorer = WarpPlace<kConfig.held, kConfig.warps, kConfig.scores>;
  using Summer = WarpPlace<kConfig.held, kConfig.warps, kConfig.gradients>;
  using Scores = Accumulator<kConfig.scores.columns>;
  static constexpr bool kKeys = kConfig.holds_keys();
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kStep = kConfig.step;
  static constexpr int kSlabs = kConfig.scores.slabs;
  static constexpr int kColumns = kConfig.scores.columns;
  static_assert(Summer::kAcross == kConfig.head_dim);
  static_assert(!kConfig.direct() || kSlabs == kConfig.gradients.slabs);
  static_assert(!kConfig.score_mod ||
                (kSlabs == 1 && kConfig.stages == 1 && Scorer::kAcross >= kStep));

  FULMEN_DEVICE int dim_of(int product) const {
    return product == 0 ? problem_.head_dim : mod_params_.value_dim;
  }
  /// A small tile has scores for only some warps.
  FULMEN_DEVICE bool scores_at(int column) const {
    return kStep % Scorer::kAcross == 0 || column + Scorer(warp_).column < kStep;
  }
  FULMEN_DEVICE int scored_row(int slab) const { return tile_.row + Scorer(warp_).row + 16 * slab; }
  FULMEN_DEVICE cuda::ScorePlace place(cuda::Step step) const {
    step.first += Scorer(warp_).column;
    return cuda::place_in<kKeys>(step, scored_row(0));
  }
  FULMEN_DEVICE std::int64_t padded_row(int head, int query) const {
    return arguments_.statistics.rows.start(head, first_block_) + query;
  }

  FULMEN_DEVICE void start(const cuda::Step& step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Rows rows = Rows::template of<kKeys>(arguments_.held[i], tile_.sequence,
                                                 kKeys ? tile_.kv_head : step.head, dim_of(i));
      copy_rows<kThreads>(shared_.held[i], rows.from(tile_.row));
    }
    load_step(step, 0);
    enter(step, true);
    if constexpr (!kKeys) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        rows_[slab].read(arguments_.statistics, padded_row(step.head, 0), scored_row(slab),
                         tile_.sequence.q_len);
      }
    }
  }

  FULMEN_DEVICE void enter(const cuda::Step& step, bool new_head) {
    if constexpr (kConfig.score_mod) {
      if (!scores_at(0)) return;
      auto& mod = shared_.mod[warp_];
      if (new_head) mod.open(problem_, mod_params_, tile_.sequence, tile_.index, step.head);
      mod.fetch(mod_params_, place(step));
    }
  }

  FULMEN_DEVICE void load_step(const cuda::Step& step, int stage) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Rows rows = Rows::template of<!kKeys>(arguments_.streamed[i], tile_.sequence,
                                                  kKeys ? step.head : tile_.kv_head, dim_of(i));
      copy_rows<kThreads>(shared_.streamed[stage][i], rows.from(step.first));
    }
    if (kKeys && threadIdx.x < kStep / 2) {
      const bool second = threadIdx.x >= kStep / 4;
      const int query = static_cast<int>(threadIdx.x % (kStep / 4)) * 4;
      const float* source = second ? arguments_.statistics.delta : arguments_.statistics.lse;
      cuda::copy_chunk(cuda::shared_address(&shared_.statistics[stage][second][query]),
                       source + padded_row(step.head, step.first + query), true);
    }
  }

  /// Makes the warp's P and dS from `column` of the step on, and uses or stores them.
  FULMEN_DEVICE void score(const cuda::Step& step, int stage, int column, bool adds_dq) {
    const int first = step.first + column;
    const float* lse = shared_.statistics[stage][0] + column;
    const cuda::HeldView<kKeys> view(tile_.sequence, {scored_row(0), scored_row(kSlabs)});
    const bool whole = view.meets_all(first, kColumns);
    HeldRows<T, kSlabs, kColumns> probs, dscores;
    // The products come after the branch, so that the compiler can weave P's arithmetic into dP's.
    const auto make = [&]<bool kCareful>() {
      Scores products[2][kSlabs];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        clear(products[i]);
        multiply<kConfig.head_dim>(products[i], rows_of(shared_.held[i], Scorer(warp_).row),
                                   rows_of(shared_.streamed[stage][i], column));
      }
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const auto hide = [&](Scores& scores) {
          if (!whole) view.hide(scores, tile_.sequence, scored_row(slab), first);
        };
        const auto with = [&](auto lses, auto deltas) {
          differentiate<kCareful>(step, products[0][slab], products[1][slab], dscores.slabs[slab],
                                  lses, deltas, hide);
        };
        if constexpr (kKeys) {
          with(cuda::ColumnValues{lse}, cuda::ColumnValues{lse + kStep});
          probs.slabs[slab].round_from(products[0][slab]);
        } else {
          with(rows_[slab].lse, rows_[slab].delta);
        }
      }
    };
    if (kConfig.score_mod || !whole || any_huge(lse)) {
      make.template operator()<true>();
    } else {
      make.template operator()<false>();
    }
    if constexpr (kKeys) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int row = Scorer(warp_).row + 16 * slab;
        if constexpr (!kConfig.direct()) shared_.probs.write(row, column, probs.slabs[slab]);
        if (!kConfig.direct() || adds_dq) shared_.dscores.write(row, column, dscores.slabs[slab]);
      }
    }
    if constexpr (kConfig.direct()) add_gradients<kColumns>(dscores, probs, stage, column);
  }

  FULMEN_DEVICE bool any_huge(const float* lse) const {
    if constexpr (kKeys) return cuda::any_huge<kColumns>(lse);
    return rows_[0].any_huge() || rows_[kSlabs - 1].any_huge();
  }

  /// Leaves P in `scores`.
  template <bool kCareful, typename Values, typename Hide>
  FULMEN_DEVICE void differentiate(const cuda::Step& step, Scores& scores, Scores& dprobs,
                                   Operand<T, kColumns>& dscores, Values lse, Values delta,
                                   const Hide& hide) {
    if constexpr (kConfig.score_mod) {
      auto& mod = shared_.mod[warp_];
      mod.differentiate(mod_params_, scores, dprobs, place(step),
                        mod.dropped(mod_params_, place(step)), lse, delta, hide);
      dscores.round_from(dprobs);
    } else {
      if constexpr (kCareful) {
        cuda::finalise_scores(scores, problem_.scale);
        hide(scores);
        cuda::recompute_final_probs(scores, lse);
      } else {
        cuda::recompute_probs(scores, problem_.scale, lse);
      }
      cuda::score_gradients(dscores, scores, dprobs, delta);
    }
  }

  /// Over kDepth of the step's rows, from `first` on.
  template <int kDepth, typename Left>
  FULMEN_DEVICE void add_gradients(const Left& dscores, const Left& probs, int stage, int first) {
    const auto& streamed = shared_.streamed[stage];
    const int column = Summer(warp_).column;
    if constexpr (kKeys)
      multiply<kDepth>(gradients_[1], probs, columns_of(streamed[1], first, column));
    multiply<kDepth>(gradients_[0], dscores, columns_of(streamed[0], first, column));
  }

  FULMEN_DEVICE void add_to_dq(const cuda::Step& step) {
    using Adder = WarpPlace<kStep, kConfig.warps, kConfig.dq>;
    const Adder own(warp_);
#pragma unroll 1
    for (int column = own.column; column < kConfig.head_dim; column += Adder::kAcross) {
      Accumulator<kConfig.dq.columns> dq[kConfig.dq.slabs];
      clear(dq);
      multiply<kConfig.held>(dq, columns_of(shared_.dscores, 0, own.row),
                             columns_of(shared_.held[0], 0, column));
      float* sums = arguments_.dq_sums +
                    padded_row(step.head, step.first + own.row) * kConfig.head_dim + 16 * column +
                    cuda::lane_index();
#pragma unroll
      for (int slab = 0; slab < kConfig.dq.slabs; ++slab) {
#pragma unroll
        for (int i = 0; i < dq[0].kSize; ++i) {
          asm volatile(
              "red.global.add.f32 [%0], %1;" ::"l"(sums + 16 * slab * kConfig.head_dim + 32 * i),
              "f"(dq[slab][i]));
        }
      }
      if (Adder::kAcross == kConfig.head_dim) break;
    }
  }

  FULMEN_DEVICE void store() {
    const Sequence& sequence = tile_.sequence;
    const auto factors = cuda::ResultFactors::of(problem_, mod_params_, tile_.index, tile_.kv_head);
    const Summer own(warp_);
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const float factor = i == 0 ? factors.scores : factors.values;
#pragma unroll
      for (int slab = 0; slab < kConfig.gradients.slabs; ++slab) {
        const int row = tile_.row + own.row + 16 * slab;
        gradients_[i][slab].scale_rows({factor, factor});
        cuda::store_rows<T>(
            gradients_[i][slab], arguments_.results[i],
            {sequence.batch, (kKeys ? sequence.k_start : sequence.q_start) + row, tile_.result_head,
             (kKeys ? sequence.k_len : sequence.q_len) - row, own.column});
      }
    }
  }

  static constexpr int kResults = kKeys ? 2 : 1;

  const BackwardArguments& arguments_;
  const AttentionProblem& problem_;
  const ScoreModParams& mod_params_;
  const cuda::GridTile& tile_;
  BackwardShared<T, kConfig>& shared_;
  int warp_;
  int first_block_;  ///< The sequence's, in PaddedRows.

  cuda::RowStatistics rows_[kSlabs];  ///< For a tile of queries.
  Accumulator<kConfig.gradients.columns> gradients_[kResults][kConfig.gradients.slabs];
};

/// The configuration comes as Named::kConfig because nvcc can't take a struct value here.
template <typename T, typename Named>
__global__ void __launch_bounds__(32 * Named::kConfig.warps, Named::kConfig.blocks)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  if constexpr (FULMEN_ARCHITECTURE >= 80) {
    constexpr BackwardConfig kConfig = Named::kConfig;
    const auto tile = arguments.grid.at<kConfig.holds_keys()>(static_cast<int>(blockIdx.x));
    if (tile.index >= 0) BackwardBlock<T, kConfig>(arguments, tile).run();
  }
}

template <int kHeadDim, bool kScoreMod, bool kRoomy>
struct DkvFor {
  static constexpr BackwardConfig kConfig = dkv_config(kHeadDim, kScoreMod, kRoomy);
  static constexpr int kLimit = kRoomy ? kRoomyShared : kTightShared;
};

template <int kHeadDim, bool kScoreMod>
struct DqFor {
  static constexpr BackwardConfig kConfig = dq_config(kHeadDim, kScoreMod);
  static constexpr int kLimit = kTightShared;
};

template <typename T, typename Named>
void launch_tiles(const BackwardArguments& arguments, const cuda::Launch& launch) {
  constexpr int kBytes = sizeof(BackwardShared<T, Named::kConfig>);
  static_assert(kBytes <= Named::kLimit);
  cuda::launch_kernel<backward_kernel<T, Named>>(
      arguments, {arguments.grid.size(), 32 * Named::kConfig.warps, kBytes}, launch,
      "attention_backward");
}

template <typename T, typename Dkv>
void launch_backward_as(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                        const cuda::Launch& launch) {
  constexpr BackwardConfig kConfig = Dkv::kConfig;
  const AttentionProblem& problem = params.problem;
  const cuda::BackwardWorkspace workspace(
      params, mod_params, backward_cuts(kConfig, params.deterministic), launch.multiprocessors);
  const cuda::QueryStatistics statistics = workspace.statistics();
  workspace.prepare(launch);
  launch_tiles<T, Dkv>(
      {{problem, mod_params, workspace.key_cut(), workspace.key_order(), launch},
       mod_params,
       {params.k, params.v},
       {params.q, params.dout},
       statistics,
       {{workspace.dk(), problem.head_dim}, {workspace.dv(), mod_params.value_dim}},
       workspace.dq_sums()},
      launch);
  workspace.add_parts(launch);
  if (!params.deterministic) {
    return finish_dq(params, mod_params, statistics.rows, workspace.dq_sums(), kConfig.head_dim,
                     launch);
  }
  const cuda::RowSink dq{params.dq, problem.head_dim};
  launch_tiles<T, DqFor<kConfig.head_dim, kConfig.score_mod>>(
      {{problem, mod_params, workspace.query_cut(), workspace.query_order(), launch},
       mod_params,
       {params.q, params.dout},
       {params.k, params.v},
       statistics,
       {dq, dq},
       nullptr},
      launch);
}

template <typename T, int kHeadDim, cuda::ScoreClass kClass>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const cuda::Launch& launch) {
  constexpr bool kScoreMod = has_score_mod(kClass);
  if constexpr (has_roomy_backward(kHeadDim, kScoreMod)) {
    if (is_roomy(launch)) {
      return launch_backward_as<T, DkvFor<kHeadDim, kScoreMod, true>>(params, mod_params, launch);
    }
  }
  launch_backward_as<T, DkvFor<kHeadDim, kScoreMod, false>>(params, mod_params, launch);
}

}  // namespace fulmen::kernels::sm80

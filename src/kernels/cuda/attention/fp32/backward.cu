// Attention backward in fp32, with the same bits on every run.
//
// Algorithm. One launch holds tiles of queries and sums dq; another holds tiles of keys and sums dk
// and dv. In each step a block computes S and dP, turns them into P and dS, and adds to a slice of
// its results' columns. mainloop.cuh has the products, the shared memory and the barriers.
#include "kernels/cuda/attention/backward_workspace.h"
#include "kernels/cuda/attention/fp32/dense.cuh"
#include "kernels/cuda/attention/kernels.h"

namespace fulmen::kernels::fp32 {
namespace {

constexpr Config config_for(bool narrow, bool keys) {
  if (!narrow) return {1, kWideColumns, 2};
  return keys ? Config{1, kPanelColumns, 3} : Config{2, kPanelColumns, 2};
}

/// Pairs are in the order of the products: for S, then for dP.
struct BackwardArguments {
  SlicedGrid grid;
  ScoreModParams mod_params;
  HeadTensor own[2], walked[2];
  cuda::QueryStatistics statistics;
  HeadTensor results[2];  ///< dk and dv, or dq.
};

template <Config kConfig, bool kKeys>
class BackwardBlock {
 public:
  FULMEN_DEVICE BackwardBlock(const BackwardArguments& arguments, const cuda::GridTile& tile)
      : arguments_(arguments),
        problem_(arguments.grid.tiles.problem()),
        mod_params_(arguments.mod_params),
        tile_(tile),
        mainloop_(kScoreModBytes<kConfig, kKeys>, arguments.grid.resident),
        row_(tile.row + mainloop_.warp_row()),
        column_(arguments.grid.slice() * kConfig.width) {}

  FULMEN_DEVICE void run() {
    cuda::Step step = tile_.steps;
    if (step.left > 0) start(step);
    const cuda::HeldView<kKeys> view(tile_.sequence, {row_, row_ + 16 * kConfig.tiles});
    typename Mainloop<kConfig>::RowFactors ones;
    for (auto& pair : ones) pair[0] = pair[1] = 1.0F;
#pragma unroll 1
    while (step.left > 0) {
      const cuda::Step next = tile_.steps.after(step);
      const int first = step.first;
      const bool active = view.meets(first, kStepRows);
      const auto scored = factors(0, step), weighed = factors(1, step);
      const auto start_next = [&] {
        if (next.left > 0) enter(next, next.head != step.head);
      };
      Scores scores, dprobs;
      mainloop_.template multiply<cuda::ScoreProduct<!kKeys>>(
          scores, scored, first, active, [&] { mainloop_.start_multiply(weighed, first); });
      mainloop_.template multiply<ProbProduct>(dprobs, weighed, first, active, [&] {
        mainloop_.start_again(scored.walked, first, column_);
      });
      if (active) differentiate(scores, dprobs, step, view.meets_all(first, kStepRows));
      if constexpr (kKeys) {
        mainloop_.accumulate(results_[0], ones, dprobs, scored.walked, first, column_, active,
                             [&] { mainloop_.start_again(weighed.walked, first, column_); });
        mainloop_.accumulate(results_[1], ones, scores, weighed.walked, first, column_, active,
                             start_next);
      } else {
        mainloop_.accumulate(results_[0], ones, dprobs, scored.walked, first, column_, active,
                             start_next);
      }
      step = next;
    }
    store();
  }

 private:
  using Scores = typename Mainloop<kConfig>::Scores;
  /// Sums over wide heads need the finer product for dP too.
  using ProbProduct =
      std::conditional_t<kConfig.narrow(), cuda::ValueProduct, cuda::ScoreProduct<!kKeys>>;
  static constexpr int kResults = kKeys ? 2 : 1;

  FULMEN_DEVICE int dim_of(int product) const {
    return product == 0 ? problem_.head_dim : mod_params_.value_dim;
  }

  FULMEN_DEVICE Factors<HeadRows, HeadRows> factors(int product, const cuda::Step& step) const {
    const int dim = dim_of(product);
    return {HeadRows::of<kKeys>(arguments_.own[product], tile_.sequence,
                                kKeys ? tile_.kv_head : tile_.result_head, dim)
                .from(tile_.row),
            HeadRows::of<!kKeys>(arguments_.walked[product], tile_.sequence,
                                 kKeys ? step.head : tile_.kv_head, dim),
            product * panels_of(problem_.head_dim)};
  }

  /// Of the sequence's first query.
  FULMEN_DEVICE std::int64_t padded_row(int head) const {
    const cuda::PaddedRows& rows = arguments_.statistics.rows;
    return rows.start(head, rows.first_block(problem_, tile_.sequence, tile_.index));
  }

  FULMEN_DEVICE void start(const cuda::Step& step) {
    mainloop_.keep_own_rows(factors(0, step));
    mainloop_.keep_own_rows(factors(1, step));
    enter(step, true);
    if constexpr (!kKeys) {
#pragma unroll
      for (int i = 0; i < kConfig.tiles; ++i) {
        rows_[i].read(arguments_.statistics, padded_row(step.head), row_ + 16 * i,
                      tile_.sequence.q_len);
      }
    }
  }

  FULMEN_DEVICE void enter(const cuda::Step& step, bool new_head) {
    mainloop_.start_multiply(factors(0, step), step.first);
    if constexpr (!kConfig.narrow()) {
      if (new_head)
        own_mod<kKeys>().open(problem_, mod_params_, tile_.sequence, tile_.index, step.head);
      own_mod<kKeys>().fetch(mod_params_, cuda::place_in<kKeys>(step, row_));
    }
  }

  /// Leaves P in `scores`, and dS in `dprobs`.
  FULMEN_DEVICE void differentiate(Scores& scores, Scores& dprobs, const cuda::Step& step,
                                   bool whole) {
#pragma unroll
    for (int i = 0; i < kConfig.tiles; ++i) {
      const auto hide = [&](Accumulator<kStepRows>& tile) {
        if (!whole) cuda::HeldView<kKeys>::hide(tile, tile_.sequence, row_ + 16 * i, step.first);
      };
      if constexpr (kKeys) {
        const std::int64_t start = padded_row(step.head) + step.first;
        differentiate_tile(scores[i], dprobs[i], step,
                           cuda::ColumnValues{arguments_.statistics.lse + start},
                           cuda::ColumnValues{arguments_.statistics.delta + start}, hide);
      } else {
        differentiate_tile(scores[i], dprobs[i], step, rows_[i].lse, rows_[i].delta, hide);
      }
    }
  }

  template <typename Values, typename Hide>
  FULMEN_DEVICE void differentiate_tile(Accumulator<kStepRows>& scores,
                                        Accumulator<kStepRows>& dprobs, const cuda::Step& step,
                                        Values lse, Values delta, const Hide& hide) {
    if constexpr (kConfig.narrow()) {
      cuda::finalise_scores(scores, problem_.scale);
      hide(scores);
      cuda::recompute_final_probs(scores, lse);
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) dprobs[i] = scores[i] * (dprobs[i] - delta(i));
    } else {
      const cuda::ScorePlace place = cuda::place_in<kKeys>(step, row_);
      auto& mod = own_mod<kKeys>();
      mod.differentiate(mod_params_, scores, dprobs, place, mod.dropped(mod_params_, place), lse,
                        delta, hide);
    }
  }

  FULMEN_DEVICE void store() {
    const Sequence& sequence = tile_.sequence;
    const auto of_head = cuda::ResultFactors::of(problem_, mod_params_, tile_.index, tile_.kv_head);
#pragma unroll
    for (int result = 0; result < kResults; ++result) {
      const float factor = result == 0 ? of_head.scores : of_head.values;
#pragma unroll
      for (int i = 0; i < kConfig.tiles; ++i) {
        const int row = row_ + 16 * i;
        store_sums(results_[result][i], {factor, factor}, arguments_.results[result],
                   dim_of(result),
                   {sequence.batch, (kKeys ? sequence.k_start : sequence.q_start) + row,
                    tile_.result_head, (kKeys ? sequence.k_len : sequence.q_len) - row, column_});
      }
    }
  }

  const BackwardArguments& arguments_;
  const AttentionProblem& problem_;
  const ScoreModParams& mod_params_;
  const cuda::GridTile& tile_;
  Mainloop<kConfig> mainloop_;
  int row_, column_;                         ///< The warp's first.
  cuda::RowStatistics rows_[kConfig.tiles];  ///< For a tile of queries.
  typename Mainloop<kConfig>::Results results_[kResults] = {};
};

template <bool kNarrow, bool kKeys>
__global__ void __launch_bounds__(kPanelThreads, config_for(kNarrow, kKeys).blocks)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  if constexpr (cuda::has_products<float>()) {
    const cuda::GridTile tile = arguments.grid.open<kKeys>();
    if (tile.index >= 0) BackwardBlock<config_for(kNarrow, kKeys), kKeys>(arguments, tile).run();
  }
}

cuda::BackwardWorkspace workspace_of(const AttentionBackwardParams& params,
                                     const ScoreModParams& mod_params, const cuda::Launch& launch) {
  const bool narrow = is_narrow(params.problem, mod_params);
  return {params,
          mod_params,
          {config_for(narrow, true).own_rows(), kStepRows, config_for(narrow, false).own_rows(),
           kStepRows},
          2 * launch.multiprocessors};
}

template <bool kNarrow, bool kKeys>
void launch_side(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                 const cuda::BackwardWorkspace& workspace, const cuda::Launch& launch) {
  constexpr Config kConfig = config_for(kNarrow, kKeys);
  const AttentionProblem& problem = params.problem;
  const auto plan =
      SharedPlan::of(kConfig, panels_of(problem.head_dim) + panels_of(mod_params.value_dim),
                     kScoreModBytes<kConfig, kKeys>, launch);
  const SlicedGrid grid{
      {problem, mod_params, kKeys ? workspace.key_cut() : workspace.query_cut(),
       kKeys ? workspace.key_order() : workspace.query_order(), launch},
      ceil_div(max(problem.head_dim, kKeys ? mod_params.value_dim : 0), kConfig.width),
      plan.resident};
  BackwardArguments arguments{grid,
                              mod_params,
                              {params.q, params.dout},
                              {params.k, params.v},
                              workspace.statistics(),
                              {kKeys ? workspace.dk() : params.dq, workspace.dv()}};
  if (kKeys) std::swap(arguments.own, arguments.walked);
  cuda::launch_kernel<backward_kernel<kNarrow, kKeys>>(
      arguments, {grid.size(), kPanelThreads, plan.bytes}, launch, "attention_backward");
}

std::size_t workspace_bytes(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                            const cuda::Launch& launch) {
  return workspace_of(params, mod_params, launch).bytes();
}

void run(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
         const cuda::Launch& launch) {
  const cuda::BackwardWorkspace workspace = workspace_of(params, mod_params, launch);
  const bool narrow = is_narrow(params.problem, mod_params);
  workspace.prepare(launch);
  (narrow ? launch_side<true, false> : launch_side<false, false>)(params, mod_params, workspace,
                                                                  launch);
  (narrow ? launch_side<true, true> : launch_side<false, true>)(params, mod_params, workspace,
                                                                launch);
  workspace.add_parts(launch);
}

}  // namespace

cuda::BackwardKernel backward_kernels() { return {workspace_bytes, run}; }

}  // namespace fulmen::kernels::fp32

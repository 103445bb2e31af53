// Attention forward in fp32.
//
// Algorithm. A block takes a tile of queries and a slice of the output's columns, and steps down
// the keys with the two products of mainloop.cuh, which has the shared memory and the barriers too.
#include "kernels/cuda/attention/fp32/dense.cuh"
#include "kernels/cuda/attention/fp32/softmax.cuh"
#include "kernels/cuda/attention/kernels.h"

namespace fulmen::kernels::fp32 {
namespace {

constexpr Config config_for(bool narrow) {
  return narrow ? Config{2, kPanelColumns, 2} : Config{1, kWideColumns, 3};
}

struct ForwardArguments {
  SlicedGrid grid;
  ScoreModParams mod_params;
  HeadTensor q, k, v, out;
  RowTensor lse;
};

template <Config kConfig>
class ForwardBlock {
 public:
  FULMEN_DEVICE ForwardBlock(const ForwardArguments& arguments, const cuda::GridTile& tile)
      : arguments_(arguments),
        problem_(arguments.grid.tiles.problem()),
        mod_params_(arguments.mod_params),
        tile_(tile),
        mainloop_(kScoreModBytes<kConfig, false>, arguments.grid.resident),
        row_(tile.row + mainloop_.warp_row()),
        column_(arguments.grid.slice() * kConfig.width) {}

  FULMEN_DEVICE void run() {
    const Sequence& sequence = tile_.sequence;
    const Factors<HeadRows, HeadRows> factors{
        HeadRows::of<false>(arguments_.q, sequence, tile_.result_head, problem_.head_dim)
            .from(tile_.row),
        HeadRows::of<true>(arguments_.k, sequence, tile_.kv_head, problem_.head_dim), 0};
    const HeadRows values =
        HeadRows::of<true>(arguments_.v, sequence, tile_.kv_head, mod_params_.value_dim);
    const auto start = [&](const cuda::Step& step) {
      if (step.left == 0) return;
      mainloop_.start_multiply(factors, step.first);
      if constexpr (!kConfig.narrow()) own_mod<false>().fetch(mod_params_, place(step));
    };

    cuda::Step step = tile_.steps;
    if (step.left > 0) mainloop_.keep_own_rows(factors);
    if constexpr (!kConfig.narrow()) {
      own_mod<false>().open(problem_, mod_params_, sequence, tile_.index, tile_.result_head);
    }
    start(step);
    const cuda::HeldView<false> view(sequence, {row_, row_ + 16 * kConfig.tiles});
#pragma unroll 1
    while (step.left > 0) {
      const cuda::Step next = tile_.steps.after(step);
      const bool active = view.meets(step.first, kStepRows);
      typename Mainloop<kConfig>::Scores scores;
      typename Mainloop<kConfig>::RowFactors rescales;
      mainloop_.template multiply<cuda::ScoreProduct<>>(scores, factors, step.first, active, [&] {
        mainloop_.start_accumulate(values, step.first, column_);
      });
      if (active) to_probs(scores, rescales, step, view.meets_all(step.first, kStepRows));
      mainloop_.accumulate(output_, rescales, scores, values, step.first, column_, active,
                           [&] { start(next); });
      step = next;
    }
    store();
  }

 private:
  FULMEN_DEVICE cuda::ScorePlace place(const cuda::Step& step) const {
    return cuda::place_in<false>(step, row_);
  }

  FULMEN_DEVICE void to_probs(typename Mainloop<kConfig>::Scores& scores,
                              typename Mainloop<kConfig>::RowFactors& rescales,
                              const cuda::Step& step, bool whole) {
#pragma unroll
    for (int i = 0; i < kConfig.tiles; ++i) {
      float scale = problem_.scale;
      if constexpr (!kConfig.narrow())
        scale = own_mod<false>().apply(mod_params_, scores[i], place(step));
      cuda::finalise_scores(scores[i], scale);
      if (!whole) cuda::hide_unseen_keys(scores[i], tile_.sequence, row_ + 16 * i, step.first);
      softmax_[i].to_probs(scores[i], {1.0F, 1.0F}, rescales[i]);
      if constexpr (!kConfig.narrow()) own_mod<false>().drop(mod_params_, scores[i], place(step));
    }
  }

  FULMEN_DEVICE void store() {
    const Sequence& sequence = tile_.sequence;
    const float sink = cuda::sink_of(mod_params_.sinks, problem_, tile_.index, tile_.result_head);
    const float of_head =
        cuda::ResultFactors::of(problem_, mod_params_, tile_.index, tile_.kv_head).values;
#pragma unroll
    for (int i = 0; i < kConfig.tiles; ++i) {
      const cuda::RowEnd upper = softmax_[i].row(0).end({1.0F, 1.0F}, of_head);
      const cuda::RowEnd lower = softmax_[i].row(1).end({1.0F, 1.0F}, of_head);
      float factor[] = {upper.factor, lower.factor}, lse[] = {upper.lse, lower.lse};
      cuda::add_sink(sink, factor, lse);
      const int row = row_ + 16 * i;
      const cuda::RowPlace place{sequence.batch, sequence.q_start + row, tile_.result_head,
                                 sequence.q_len - row, column_};
      store_sums(output_[i], factor, arguments_.out, mod_params_.value_dim, place);
      if (column_ == 0) cuda::store_lse(lse, arguments_.lse, place);
    }
  }

  const ForwardArguments& arguments_;
  const AttentionProblem& problem_;
  const ScoreModParams& mod_params_;
  const cuda::GridTile& tile_;
  Mainloop<kConfig> mainloop_;
  int row_, column_;  ///< The warp's first.
  typename Mainloop<kConfig>::Results output_ = {};
  Softmax softmax_[kConfig.tiles];
};

template <bool kNarrow>
__global__ void __launch_bounds__(kPanelThreads, config_for(kNarrow).blocks)
    forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  if constexpr (cuda::has_products<float>()) {
    const cuda::GridTile tile = arguments.grid.open<false>();
    if (tile.index >= 0) ForwardBlock<config_for(kNarrow)>(arguments, tile).run();
  }
}

cuda::StepCut cut_of(bool narrow) {
  return {{cuda::Cut::Along::kQueries, config_for(narrow).own_rows()}, kStepRows};
}

template <bool kNarrow>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch) {
  constexpr Config kConfig = config_for(kNarrow);
  const AttentionProblem& problem = params.problem;
  const auto plan =
      SharedPlan::of(kConfig, panels_of(problem.head_dim), kScoreModBytes<kConfig, false>, launch);
  const SlicedGrid grid{{problem, mod_params, cut_of(kNarrow), params.workspace, launch},
                        ceil_div(mod_params.value_dim, kConfig.width),
                        plan.resident};
  cuda::launch_kernel<forward_kernel<kNarrow>>(
      ForwardArguments{grid, mod_params, params.q, params.k, params.v, params.out, params.lse},
      {grid.size(), kPanelThreads, plan.bytes}, launch, "attention");
}

std::size_t workspace(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                      const cuda::Launch&) {
  return cuda::order_bytes(params.problem, mod_params,
                           cut_of(is_narrow(params.problem, mod_params)));
}

void run(const AttentionForwardParams& params, const ScoreModParams& mod_params,
         const cuda::Launch& launch) {
  (is_narrow(params.problem, mod_params) ? launch_forward<true>
                                         : launch_forward<false>)(params, mod_params, launch);
}

}  // namespace

cuda::ForwardKernel forward_kernels() { return {workspace, run}; }

}  // namespace fulmen::kernels::fp32

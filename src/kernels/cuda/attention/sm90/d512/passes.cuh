// The two passes for wide heads: which launches they make, and with which tensors.
//
// Forward:  out.
// Backward: prepare -> dq -> dk -> dv, and the sums of their parts if the tiles of keys are split.
#pragma once

#include "kernels/cuda/attention/sm90/d512/kernel.cuh"
#include "kernels/cuda/attention/sm90/d512/launchers.h"

namespace fulmen::kernels::sm90::d512 {

template <Result kResult, bool kScoreMod>
struct Build {
  static constexpr Config kConfig = config_for(kResult, kScoreMod);
  using Arguments = ArgumentsFor<kConfig>;
};

template <typename T, Result kResult, bool kScoreMod>
void launch_for(const typename Build<kResult, kScoreMod>::Arguments& arguments,
                const cuda::Launch& launch) {
  using Named = Build<kResult, kScoreMod>;
  constexpr int kBytes = sizeof(Shared<T, Named::kConfig>);
  static_assert(kBytes <= kSharedMemoryLimit);
  const Grid grid{arguments.side.blocks(), block_threads(kConsumers), kBytes,
                  arguments.side.cluster()};
  launch_kernel<attention_kernel<T, Named>>(
      arguments, grid, launch, kResult == Result::kOut ? "attention" : "attention_backward");
}

inline Source source_of(const AttentionProblem& problem, const HeadTensor& tensor,
                        const HeadShape& shape, int least_slices = 1) {
  return {make_tensor_map(tensor, shape, problem.packed(), {kRows, panel_columns(kSliceColumns)}),
          max(ceil_div(shape.head_dim, kSliceColumns), least_slices)};
}

template <typename T, bool kScoreMod>
void launch_forward(const AttentionForwardParams& params, const ScoreModParams& mod_params,
                    const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  launch_for<T, Result::kOut, kScoreMod>(
      {.held = {source_of(problem, params.q, query_shape(problem), kRegisterSlices)},
       .scored = {source_of(problem, params.k, key_shape(problem), kRegisterSlices)},
       .added = source_of(problem, params.v, key_shape(problem, mod_params.value_dim)),
       .side = QuerySide<kScoreMod>::of(problem, mod_params, params.workspace, launch),
       .statistics = {{problem, kRows}},
       .result = {params.out, mod_params.value_dim},
       .lse = params.lse,
       .sinks = mod_params.sinks},
      launch);
}

template <typename T, bool kScoreMod>
void launch_backward(const AttentionBackwardParams& params, const ScoreModParams& mod_params,
                     const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const cuda::BackwardWorkspace workspace(params, mod_params, kCuts, launch.multiprocessors);
  const Source q = source_of(problem, params.q, query_shape(problem), kRegisterSlices);
  const Source k = source_of(problem, params.k, key_shape(problem), kRegisterSlices);
  const Source v = source_of(problem, params.v, key_shape(problem, mod_params.value_dim));
  const Source dout = source_of(problem, params.dout, query_shape(problem, mod_params.value_dim));
  // First, because dk and dv wait for nothing after dq's start.
  const KeySide dk_side(problem, mod_params, workspace, workspace.key_order(0), launch);
  const KeySide dv_side(problem, mod_params, workspace, workspace.key_order(1), launch);
  workspace.prepare(launch);
  launch_for<T, Result::kDq, kScoreMod>(
      {.held = {q, dout},
       .scored = {k, v},
       .added = k,
       .side = QuerySide<kScoreMod>::of(problem, mod_params, workspace.query_order(), launch),
       .statistics = workspace.statistics(),
       .result = {params.dq, problem.head_dim}},
      launch);
  launch_for<T, Result::kDk, kScoreMod>({.held = {k, v},
                                         .scored = {q, dout},
                                         .added = q,
                                         .side = dk_side,
                                         .statistics = workspace.statistics(),
                                         .result = {workspace.dk(), problem.head_dim}},
                                        launch);
  launch_for<T, Result::kDv, kScoreMod>({.held = {k},
                                         .scored = {q},
                                         .added = dout,
                                         .side = dv_side,
                                         .statistics = workspace.statistics(),
                                         .result = {workspace.dv(), mod_params.value_dim}},
                                        launch);
  workspace.add_parts(launch);
}

}  // namespace fulmen::kernels::sm90::d512

// The two passes for wide heads: which launches they make, and with which tensors.
//
// Forward:  out.
// Backward: prepare -> dq -> dk -> dv, and the sums of their parts if the tiles of keys are split.
#pragma once

#include "kernels/cuda/attention/sm90/d512/kernel.cuh"
#include "kernels/cuda/attention/sm90/d512/launchers.h"

namespace fulmen::kernels::sm90::wide {

template <Result kResult, bool kVaried>
struct Build {
  static constexpr Config kConfig = config_for(kResult, kVaried);
  using Arguments = ArgumentsFor<kConfig>;
};

template <typename T, Result kResult, bool kVaried>
void launch_for(const typename Build<kResult, kVaried>::Arguments& arguments,
                const cuda::Launch& launch) {
  using Named = Build<kResult, kVaried>;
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
          greater(ceil_div(shape.head_dim, kSliceColumns), least_slices)};
}

template <typename T, bool kVaried>
void launch_forward(const AttentionForwardParams& params, const AttentionVariant& variant,
                    const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  launch_for<T, Result::kOut, kVaried>(
      {.held = {source_of(problem, params.q, query_shape(problem), kRegisterSlices)},
       .scored = {source_of(problem, params.k, key_shape(problem), kRegisterSlices)},
       .added = source_of(problem, params.v, key_shape(problem, variant.value_dim)),
       .side = QuerySide<kVaried>::of(problem, variant, params.workspace, launch),
       .statistics = {{problem, kRows}},
       .result = {params.out, variant.value_dim},
       .lse = params.lse,
       .sinks = variant.sinks},
      launch);
}

template <typename T, bool kVaried>
void launch_backward(const AttentionBackwardParams& params, const AttentionVariant& variant,
                     const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const cuda::BackwardWorkspace workspace(params, variant, kCuts, launch.multiprocessors);
  const Source q = source_of(problem, params.q, query_shape(problem), kRegisterSlices);
  const Source k = source_of(problem, params.k, key_shape(problem), kRegisterSlices);
  const Source v = source_of(problem, params.v, key_shape(problem, variant.value_dim));
  const Source dout = source_of(problem, params.dout, query_shape(problem, variant.value_dim));
  // First, because dk and dv wait for nothing after dq's start.
  const KeySide dk_side(problem, variant, workspace, workspace.key_order(0), launch);
  const KeySide dv_side(problem, variant, workspace, workspace.key_order(1), launch);
  workspace.prepare(launch);
  launch_for<T, Result::kDq, kVaried>(
      {.held = {q, dout},
       .scored = {k, v},
       .added = k,
       .side = QuerySide<kVaried>::of(problem, variant, workspace.query_order(), launch),
       .statistics = workspace.statistics(),
       .result = {params.dq, problem.head_dim}},
      launch);
  launch_for<T, Result::kDk, kVaried>({.held = {k, v},
                                       .scored = {q, dout},
                                       .added = q,
                                       .side = dk_side,
                                       .statistics = workspace.statistics(),
                                       .result = {workspace.dk(), problem.head_dim}},
                                      launch);
  launch_for<T, Result::kDv, kVaried>({.held = {k},
                                       .scored = {q},
                                       .added = dout,
                                       .side = dv_side,
                                       .statistics = workspace.statistics(),
                                       .result = {workspace.dv(), variant.value_dim}},
                                      launch);
  workspace.add_parts(launch);
}

}  // namespace fulmen::kernels::sm90::wide

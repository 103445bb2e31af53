#include "kernels/cuda/paged/decode/decode.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/paged/workspace.h"

namespace fulmen::kernels::cuda {
namespace {

/// The short kernel has no schedule, and a worker for each partial result.
PagedPlan plan_of(const PagedAttentionParams& params, ShortSplit cut, const Launch& launch) {
  int workers = kDecodeBlocks * launch.multiprocessors;
  if (cut.parts > 0) {
    workers = cut.clustered ? 1
                            : sequence_count(params.problem) * params.problem.kv_heads * cut.parts *
                                  cut.tiles;
  }
  return {
      params, decode_config(params).key_shift(), workers, {.most = kDecodeRows, .item_cost = 1}};
}

}  // namespace

ShortSplit short_split_of(const PagedAttentionParams& params, const Launch& launch) {
  constexpr int kMostTiles = 16;
  const AttentionProblem& problem = params.problem;
  if (most_rows(problem) > kMostTiles * kDecodeRows) return {};
  const int tiles = max(ceil_div(static_cast<int>(most_rows(problem)), kDecodeRows), 1);
  const auto keys = static_cast<int>(
      min<std::int64_t>(params.cache.table.capacity, problem.window_left + problem.q_rows));
  // The blocks of the spare rows, which are seldom there, end at once.
  const int sequences = tiles > 1 ? max(problem.batch, 1) : sequence_count(problem);
  return short_split(max(ceil_div(keys, 1 << decode_config(params).key_shift()), 1),
                     std::int64_t{sequences} * problem.kv_heads, launch.multiprocessors,
                     launch.architecture >= 90, tiles);
}

std::size_t decode_workspace(const PagedAttentionParams& params, const Launch& launch) {
  return PagedWorkspace(plan_of(params, short_split_of(params, launch), launch),
                        params.problem.head_dim)
      .bytes;
}

void launch_decode_kernels(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                           const Launch& launch) {
  const ShortSplit cut = short_split_of(params, launch);
  const auto run = params.q.dtype == DType::kFloat16 ? launch_decode_kernels_as<__half>
                                                     : launch_decode_kernels_as<__nv_bfloat16>;
  run(params, mod_params, plan_of(params, cut, launch), cut, launch);
}

}  // namespace fulmen::kernels::cuda

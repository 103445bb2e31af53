#include "kernels/cuda/paged/decode/decode.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/attention/addressable.h"
#include "kernels/cuda/paged/workspace.h"

namespace fulmen::kernels::cuda {
namespace {

/// The short kernel has no schedule, and a worker for each partial result.
PagedPlan plan_of(const PagedAttentionParams& params, ShortSplit cut, const Launch& launch) {
  int workers = kDecodeBlocks * launch.multiprocessors;
  if (cut.parts > 0) {
    workers =
        cut.clustered ? 1 : sequence_count(params.problem) * params.problem.kv_heads * cut.parts;
  }
  return {params, decode_config(params).key_shift(), workers, {.most = kDecodeRows}};
}

/// Whether the shapes show that no sequence has more than kDecodeRows.
bool has_only_decode_rows(const AttentionProblem& problem) {
  return std::int64_t{problem.q_rows} * problem.heads <=
         std::int64_t{kDecodeRows} * problem.kv_heads;
}

/// Whether these kernels can read the call's tensors, and may be used. The warps find a slot in
/// both pools by one 32-bit count of 16-byte chunks.
bool suits_decode_kernels(const PagedAttentionParams& params, const ScoreModParams& mod_params) {
  const AttentionProblem& problem = params.problem;
  const HeadTensor& k = params.cache.k;
  const HeadTensor& v = params.cache.v;
  const HeadShape pool = pool_shape(params);
  const std::int64_t last_slot = (pool.batch - 1) * k.batch_stride + (pool.rows - 1) * k.row_stride;
  return !params.batch_invariant && decode_config(params).exists() &&
         mod_params.value_dim == problem.head_dim &&
         problem.heads / problem.kv_heads <= kDecodeRows &&
         has_whole_chunks(params.q, query_shape(problem)) && has_whole_chunks(k, pool) &&
         has_whole_chunks(v, pool) && k.batch_stride == v.batch_stride &&
         k.row_stride == v.row_stride && k.batch_stride >= 0 && k.row_stride >= 0 &&
         last_slot * size_of(k.dtype) < std::int64_t{16} << 32;
}

ShortSplit cut_of(const PagedAttentionParams& params, const Launch& launch) {
  const AttentionProblem& problem = params.problem;
  if (!has_only_decode_rows(problem)) return {};
  const auto keys = static_cast<int>(
      min<std::int64_t>(params.cache.table.capacity, problem.window_left + problem.q_rows));
  return short_split(max(ceil_div(keys, 1 << decode_config(params).key_shift()), 1),
                     std::int64_t{sequence_count(problem)} * problem.kv_heads,
                     launch.multiprocessors, launch.architecture >= 90);
}

}  // namespace

PagedRoute route_of(const PagedAttentionParams& params, const ScoreModParams& mod_params) {
  const AttentionProblem& problem = params.problem;
  if (!suits_decode_kernels(params, mod_params)) return {false, true};
  if (has_only_decode_rows(problem)) return {true, false};
  // Unified kernels can't dequantise FP8 at the speed of memory. Over this many bytes, that
  // outweighs two more launches.
  constexpr double kLeastBytes = 32 << 20;
  const double bytes =
      2.0 * (problem.batch - 1) * params.cache.table.capacity * problem.kv_heads * problem.head_dim;
  return {decode_config(params).fp8 && problem.packed() && bytes >= kLeastBytes, true};
}

std::size_t decode_workspace(const PagedAttentionParams& params, const Launch& launch) {
  return PagedWorkspace(plan_of(params, cut_of(params, launch), launch), params.problem.head_dim)
      .bytes;
}

void launch_decode_kernels(const PagedAttentionParams& params, const ScoreModParams& mod_params,
                           const Launch& launch) {
  const ShortSplit cut = cut_of(params, launch);
  const auto run = params.q.dtype == DType::kFloat16 ? launch_decode_kernels_as<__half>
                                                     : launch_decode_kernels_as<__nv_bfloat16>;
  run(params, mod_params, plan_of(params, cut, launch), cut, launch);
}

}  // namespace fulmen::kernels::cuda

// Picks the kernel for a dtype and head dim, and sizes its workspace.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <string>

#include "fulmen/error.h"
#include "fulmen_head_dims.h"
#include "kernels/cuda/common/plan.h"
#include "kernels/cuda/sm90/attention_launch.h"
#include "kernels/cuda/sm90/backward_ends.h"
#include "kernels/cuda/sm90/backward_workspace.h"
#include "kernels/cuda/sm90/paged_workspace.h"
#include "kernels/cuda/sm90/sm90.h"
#include "kernels/cuda/sm90/tensor_map.h"

namespace fulmen::kernels::sm90 {
namespace {

/// Calls visit<T, D>() with the smallest built head dim D that is enough; TMA pads with zeros.
template <int... kHeadDims, typename Visit>
void with_kernel(DType dtype, int head_dim, const Visit& visit) {
  const auto with_type = [&]<typename T>() {
    (void)((head_dim <= kHeadDims && (visit.template operator()<T, kHeadDims>(), true)) || ...);
  };
  if (dtype == DType::kFloat16) {
    with_type.template operator()<__half>();
  } else {
    with_type.template operator()<__nv_bfloat16>();
  }
}

/// Schedules count tiles in an int. The limit is far beyond any GPU's memory at useful head dims.
void check_tile_count(const AttentionProblem& problem, cuda::Cut::Along along) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 28;
  if (cuda::most_tiles(problem, {along, kGroupRows}) > kLimit / problem.heads) {
    throw Error(Error::Kind::kValue, "attention: the batch has more than " +
                                         std::to_string(kLimit) +
                                         " tiles of 64 rows over all heads; split it");
  }
}

/// The same for rows, tiles and blocks of keys in a paged schedule.
void check_paged_size(const PagedAttentionParams& params, const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  const std::int64_t sequences = sequence_count(problem);
  const std::int64_t vectors =
      (std::int64_t{problem.tensor_batch()} * problem.q_rows + sequences) * problem.heads;
  const std::int64_t tiles = sequences + 2 * launch.multiprocessors;
  if (vectors > cuda::kMostPagedWork ||
      tiles * (params.cache.table.capacity / 64 + 1) > cuda::kMostPagedWork) {
    throw Error(Error::Kind::kValue,
                "paged_attention: the batch has more than 2^30 heads over all its tokens, or "
                "page_table has room for more than 2^36 keys over all its sequences; split it");
  }
}

/// TMA can't describe a tensor with no rows. One row that no query sees stands in for it.
AttentionForwardParams with_unseen_key(AttentionForwardParams params) {
  params.k = params.v = {.data = params.q.data, .dtype = params.q.dtype};
  params.problem.k_rows = 1;
  params.problem.q_offsets = {};
  params.problem.has_q_offset = true;
  params.problem.q_offset = -kUnbounded;
  params.problem.window_right = 0;
  return params;
}

}  // namespace

std::size_t attention_forward_workspace(const AttentionForwardParams& params) {
  return cuda::plan_bytes(params.problem, {cuda::Cut::Along::kQueries, kGroupRows});
}

void attention_forward(const AttentionForwardParams& params, const cuda::Launch& launch) {
  if (params.problem.k_rows == 0) return attention_forward(with_unseen_key(params), launch);
  check_tile_count(params.problem, cuda::Cut::Along::kQueries);
  with_kernel<FULMEN_HEAD_DIMS>(
      params.q.dtype, params.problem.head_dim,
      [&]<typename T, int kHeadDim>() { launch_forward<T, kHeadDim>(params, launch); });
}

std::size_t attention_backward_workspace(const AttentionBackwardParams& params,
                                         const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  if (problem.q_rows == 0 || problem.k_rows == 0) return 0;
  check_tile_count(problem, cuda::Cut::Along::kQueries);
  check_tile_count(problem, cuda::Cut::Along::kKeys);
  std::size_t bytes = 0;
  with_kernel<FULMEN_HEAD_DIMS>(params.q.dtype, problem.head_dim, [&]<typename, int kHeadDim>() {
    const BackwardConfig config = backward_config(kHeadDim, runs_together(params, kHeadDim));
    bytes = BackwardWorkspace(problem, config, launch.multiprocessors).bytes;
  });
  return bytes;
}

void attention_backward(const AttentionBackwardParams& params, const cuda::Launch& launch) {
  const AttentionProblem& problem = params.problem;
  if (problem.q_rows == 0 || problem.k_rows == 0) {
    add_splits(nullptr, 0, params.dq, query_shape(problem), launch);
    add_splits(nullptr, 0, params.dk, key_shape(problem), launch);
    add_splits(nullptr, 0, params.dv, key_shape(problem), launch);
    return;
  }
  with_kernel<FULMEN_HEAD_DIMS>(params.q.dtype, problem.head_dim, [&]<typename T, int kHeadDim>() {
    launch_backward<T, kHeadDim>(params, launch);
  });
}

std::size_t paged_attention_workspace(const PagedAttentionParams& params,
                                      const cuda::Launch& launch) {
  check_paged_size(params, launch);
  std::size_t bytes = 0;
  with_kernel<FULMEN_HEAD_DIMS>(
      params.q.dtype, params.problem.head_dim, [&]<typename, int kHeadDim>() {
        constexpr PagedConfig kConfig = paged_config(kHeadDim);
        const cuda::PagedPlan plan(params, kConfig.key_shift, launch.multiprocessors);
        bytes = PagedWorkspace(plan, kConfig, size_of(params.cache.k.dtype) == 1).bytes;
      });
  return bytes;
}

void paged_attention(const PagedAttentionParams& params, const cuda::Launch& launch) {
  with_kernel<FULMEN_HEAD_DIMS>(
      params.q.dtype, params.problem.head_dim,
      [&]<typename T, int kHeadDim>() { launch_paged<T, kHeadDim>(params, launch); });
}

}  // namespace fulmen::kernels::sm90

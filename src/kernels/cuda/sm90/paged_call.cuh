// What the paged kernels have in common: the arguments, the start of the work, and a row's end.
#pragma once

#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/common/row_softmax.cuh"
#include "kernels/cuda/common/store_rows.cuh"
#include "kernels/cuda/sm90/gather.cuh"
#include "kernels/cuda/sm90/paged_workspace.h"

namespace fulmen::kernels::sm90 {

/// A row of a tile, in q's shape.
struct TokenHead {
  int token, head;
};

/// Four columns of a row's partial result.
struct RowPart {
  float4 sums{};
  cuda::RowWeights weights;

  /// To a row that is laid out as in PartialResults.
  FULMEN_DEVICE void write(float* row, int column, int columns) const {
    *reinterpret_cast<float4*>(row + column) = sums;
    if (column == 0) *reinterpret_cast<cuda::RowWeights*>(row + columns) = weights;
  }

  /// Folds the parts of `team` neighbouring lanes, a power of two. The whole warp calls it.
  FULMEN_DEVICE RowPart over_team(int team, cuda::ScoreScale scale) const {
    float top = weights.reference;
    for (int distance = 1; distance < team; distance *= 2) {
      top = fmaxf(top, __shfl_xor_sync(cuda::kWholeWarp, top, distance));
    }
    const float factor = scale.factor(weights.reference, top);
    float x[] = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor,
                 weights.sum * factor};
    for (int distance = 1; distance < team; distance *= 2) {
#pragma unroll
      for (float& term : x) term += __shfl_xor_sync(cuda::kWholeWarp, term, distance);
    }
    return {{x[0], x[1], x[2], x[3]}, {top, x[4]}};
  }
};

struct PagedCall {
  cuda::PagedPlan plan;
  RowSource q, k, v;
  cuda::RowSink out;
  RowTensor lse;
  HeadScale k_scale, v_scale;
  PartialResults partials;
  cuda::MergeTask* tasks;
  int* counter;
  int early_keys;  ///< How many a block asks L2 for.

  PagedCall(const PagedAttentionParams& params, const cuda::PagedPlan& paged_plan,
            const PagedWorkspace& workspace)
      : plan(paged_plan),
        q(params.q, query_shape(params.problem)),
        k(params.cache.k, pool_shape(params)),
        v(params.cache.v, pool_shape(params)),
        out(params.out, params.problem.head_dim),
        lse(params.lse),
        k_scale(params.cache.k_scale),
        v_scale(params.cache.v_scale),
        partials(workspace.layout),
        tasks(reinterpret_cast<cuda::MergeTask*>(static_cast<char*>(params.workspace) +
                                                 PagedWorkspace::kTasks)),
        counter(static_cast<int*>(params.workspace)),
        early_keys(k.chunked && v.chunked && plan.may_cut_tiles()
                       ? early_bytes(params) / (2 * k.row_bytes * plan.workers)
                       : 0) {
    partials.data =
        reinterpret_cast<float*>(static_cast<char*>(params.workspace) + workspace.partials);
  }

  /// Enough to last until the kernel's own loads take over, and little enough to stay in L2.
  static int early_bytes(const PagedAttentionParams& params) {
    return (takes_decode_kernel(params) ? 16 : 24) << 20;
  }

  FULMEN_DEVICE cuda::ScoreScale score_scale(int kv_head) const {
    return cuda::ScoreScale::of(__fmul_rn(plan.problem.scale, k_scale[kv_head]));
  }

  FULMEN_DEVICE TokenHead place_of(const cuda::TileRows& rows, int row, int kv_head) const {
    return {rows.q_start + (rows.first + row) / plan.group,
            kv_head * plan.group + (rows.first + row) % plan.group};
  }

  /// Normalises and stores some columns of a row, and with the first of them its LSE.
  template <int kWidth>
  FULMEN_DEVICE void finish(const cuda::TileRows& rows, int row, int kv_head, int column,
                            const float (&sums)[kWidth], cuda::RowWeights weights) const {
    const TokenHead place = place_of(rows, row, kv_head);
    const float factor = weights.normaliser(v_scale[kv_head]);
    const HeadTensor& target = out.tensor;
    const std::int64_t start = target.offset(rows.batch, place.token, place.head);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (column + i >= out.head_dim) break;
      cuda::store_float(target.data, target.dtype, start + (column + i) * target.dim_stride,
                        __fmul_rn(sums[i], factor));
    }
    if (lse.data != nullptr && column == 0) {
      lse.at(rows.batch, place.token, place.head) = weights.lse(score_scale(kv_head));
    }
  }

  FULMEN_DEVICE void finish(const cuda::TileRows& rows, int row, int kv_head, int column,
                            const RowPart& part) const {
    finish(rows, row, kv_head, column, {part.sums.x, part.sums.y, part.sums.z, part.sums.w},
           part.weights);
  }
};

/// A whole warp calls this, after the kernel before has ended.
FULMEN_DEVICE void start_scheduler(cuda::PieceScheduler& scheduler, const cuda::PagedPlan& plan) {
  const int lane = cuda::lane_index();
  cuda::PagedWork total = cuda::PieceScheduler::work_of_run(plan, lane);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const cuda::PagedWork before{__shfl_up_sync(cuda::kWholeWarp, total.shared_blocks, distance),
                                 __shfl_up_sync(cuda::kWholeWarp, total.whole_tiles, distance)};
    if (lane >= distance) total = total.plus(before);
  }
  scheduler.set_total(lane, total);
  __syncwarp();
  if (lane == 0) scheduler.start(plan, static_cast<int>(blockIdx.x));
}

}  // namespace fulmen::kernels::sm90

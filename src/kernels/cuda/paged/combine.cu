#include "kernels/cuda/paged/combine.h"
#include "kernels/cuda/paged/decode/decode.h"

#include <bit>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/paged/call.cuh"

namespace fulmen::kernels::cuda {
namespace {

constexpr int kWarps = 4;
constexpr const char* kWhat = "paged_attention";

__global__ void clear_kernel(int* counter) {
  pdl_trigger();
  pdl_wait();
  *counter = 0;
}

struct MergeArguments {
  PagedCall call;
  Divisor tiles;  ///< Tasks times heads; the grid has one or more blocks for each.
  Divisor runs;   ///< Of a thread's columns in a row, or of a warp's.
};

/// A thread merges four columns of a row.
FULMEN_DEVICE void merge_quad(const PagedCall& call, const MergeTask& task, int kv_head, int row,
                              int column) {
  constexpr int kBatch = 8;
  const ScoreScale scale = call.score_scale(kv_head);
  const std::int64_t stride = call.partials.slot_floats();
  const float* partial = call.partials.at(task.slot, kv_head, row);
  RowPart total;
  for (int left = task.count; left > 0; left -= kBatch) {
    RowPart parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, partial += stride) {
      if (i < left) parts[i] = RowPart::read(partial, column, call.partials.columns);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 2 == 0 && i >= left) break;  // Merging in nothing changes no bit.
      total.merge(parts[i], scale);
    }
  }
  call.finish(task.rows, row, kv_head, column, total);
}

/// A warp merges 32 columns of a row, with more partial results in flight. It gives the same bits,
/// but lane i works out the factors of partial result i, all at the same time.
FULMEN_DEVICE void merge_run(const PagedCall& call, const MergeTask& task, int kv_head, int row,
                             int column) {
  constexpr int kBatch = 32;
  const int lane = lane_index();
  const ScoreScale scale = call.score_scale(kv_head);
  const std::int64_t stride = call.partials.slot_floats();
  const float* partial = call.partials.at(task.slot, kv_head, row);
  RowProbs total;
  float sum = 0.0F;
  for (int left = task.count; left > 0; left -= kBatch, partial += kBatch * stride) {
    RowProbs own;
    if (lane < left) {
      own = *reinterpret_cast<const RowProbs*>(partial + lane * stride + call.partials.columns);
    }
    float outputs[kBatch] = {};
    const float* source = partial + min(column, call.partials.columns - 1);
#pragma unroll
    for (int i = 0; i < kBatch; ++i, source += stride) {
      if (i < left) outputs[i] = *source;
    }

    float top = fmaxf(own.reference, total.reference);
#pragma unroll
    for (int distance = 1; distance < kBatch; distance *= 2) {
      top = fmaxf(top, __shfl_up_sync(kWholeWarp, top, distance));
    }
    const float below = __shfl_up_sync(kWholeWarp, top, 1);
    const float earlier = scale.factor(lane == 0 ? total.reference : below, top);
    const float later = scale.factor(own.reference, top);
    total.reference = __shfl_sync(kWholeWarp, top, kBatch - 1);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && i >= left) break;
      const RowProbs::Blend blend{__shfl_sync(kWholeWarp, earlier, i),
                                  __shfl_sync(kWholeWarp, later, i)};
      total.sum = blend(total.sum, __shfl_sync(kWholeWarp, own.sum, i));
      sum = blend(sum, outputs[i]);
    }
  }
  call.finish(task.rows, row, kv_head, column, {sum}, total);
}

/// kLanes work together: a warp, or one.
template <int kLanes>
__global__ void __launch_bounds__(32 * kWarps)
    merge_kernel(const __grid_constant__ MergeArguments arguments) {
  constexpr int kUnits = 32 * kWarps / kLanes;
  const PagedCall& call = arguments.call;
  const int tile = static_cast<int>(blockIdx.x) % arguments.tiles;
  const int unit = static_cast<int>(threadIdx.x / kLanes);
  const int first =
      static_cast<int>(blockIdx.x) / arguments.tiles * kUnits + (kLanes > 1 ? uniform(unit) : unit);
  const int step = static_cast<int>(gridDim.x) / arguments.tiles * kUnits;
  const int kv_head = tile % call.plan.kv_heads;
  pdl_trigger();
  pdl_wait();

  const MergeTask task = call.tasks[tile / call.plan.kv_heads];
  if (task.count == 0) return;
  for (int run = first; run < task.rows.count * arguments.runs; run += step) {
    const int row = run / arguments.runs;
    if constexpr (kLanes > 1) {
      merge_run(call, task, kv_head, row, run % arguments.runs * kLanes + lane_index());
    } else {
      merge_quad(call, task, kv_head, row, run % arguments.runs * 4);
    }
  }
}

template <int kLanes>
void launch_merge(const PagedCall& call, const Launch& launch) {
  const PagedPlan& plan = call.plan;
  const Divisor tiles(plan.task_count() * plan.kv_heads);
  const Divisor runs(ceil_div(call.out.head_dim, kLanes > 1 ? kLanes : 4));
  const int most_parts = ceil_div((kLanes > 1 ? 4 : 16) * launch.multiprocessors, int{tiles});
  const int parts = min(ceil_div(plan.slot_rows * runs * kLanes, 32 * kWarps), most_parts);
  launch_kernel<merge_kernel<kLanes>>(MergeArguments{call, tiles, runs},
                                      {tiles * parts, 32 * kWarps}, launch, kWhat);
}

struct PartsArguments {
  PagedCall call;
  int parts;
  Divisor split;   ///< The lanes that share four columns, one for each part.
  Divisor quads;   ///< Of columns, in a row.
  Divisor blocks;  ///< For each tile and key/value head.
  Divisor tiles;   ///< Of each sequence.
};

/// Every address follows from the thread's number, so all it waits for is one load.
__global__ void __launch_bounds__(32 * kWarps)
    merge_parts_kernel(const __grid_constant__ PartsArguments arguments) {
  const PagedCall& call = arguments.call;
  const int head = static_cast<int>(blockIdx.x) / arguments.blocks;
  const int tile = head / call.plan.kv_heads;
  const int kv_head = head % call.plan.kv_heads;
  const int thread =
      static_cast<int>(blockIdx.x) % arguments.blocks * 32 * kWarps + static_cast<int>(threadIdx.x);
  const int part = thread % arguments.split;
  const int row = thread / arguments.split / arguments.quads;
  const int column = thread / arguments.split % arguments.quads * 4;
  const float* partial = call.partials.at(tile * arguments.parts + part, kv_head, row);
  pdl_trigger();
  pdl_wait();

  const TileRows rows =
      short_tile(call.plan.tile_of(tile / arguments.tiles, kv_head).rows, tile % arguments.tiles);
  RowPart own;
  if (row < rows.count && part < arguments.parts) {
    own = {*reinterpret_cast<const float4*>(partial + column),
           *reinterpret_cast<const RowProbs*>(partial + call.partials.columns)};
  }
  const RowPart all = own.over_lanes(arguments.split, call.score_scale(kv_head));
  if (row < rows.count && part == 0) call.finish(rows, row, kv_head, column, all);
}

}  // namespace

void merge_parts(const PagedCall& call, ShortSplit cut, const Launch& launch) {
  const PagedPlan& plan = call.plan;
  const Divisor split(static_cast<int>(std::bit_ceil(static_cast<unsigned>(cut.parts))));
  const Divisor quads(call.partials.columns / 4);
  const Divisor blocks(ceil_div(plan.slot_rows * quads * split, 32 * kWarps));
  launch_kernel<merge_parts_kernel>(
      PartsArguments{call, cut.parts, split, quads, blocks, Divisor(cut.tiles)},
      {sequence_count(plan.problem) * cut.tiles * plan.kv_heads * blocks, 32 * kWarps}, launch,
      kWhat);
}

void clear_counter(int* counter, const Launch& launch) {
  launch_kernel<clear_kernel>(counter, {1, 1}, launch, kWhat);
}

void merge_partials(const PagedCall& call, const Launch& launch) {
  // A few sequences have many partial results each, and narrow lanes have more of those in flight.
  if (call.plan.slot_rows <= 16 && call.plan.shares > 8 * call.plan.problem.batch) {
    return launch_merge<32>(call, launch);
  }
  launch_merge<1>(call, launch);
}

}  // namespace fulmen::kernels::cuda

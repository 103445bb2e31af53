// Decode steps over so little cache that the schedule and its merge would take as long as the
// reading.
//
// Algorithm. The keys of each sequence and key/value head are cut into equal parts, one for each
// block and tile of 8 rows. Warps work as in the decode kernel (warp.cuh), and the block merges
// their results. If the parts are a cluster, each block then finishes a share of the rows' columns
// from the results of all. Otherwise merge_parts does.
//
// Shared memory. The warps' results, and the block's.
//
// Barriers. The block's, when the warps have written. Two of the cluster's enclose its merge.
#pragma once

#include "kernels/cuda/device/cluster.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/paged/combine.h"
#include "kernels/cuda/paged/decode/warp.cuh"
#include "kernels/cuda/paged/prefetch.cuh"

namespace fulmen::kernels::cuda {

inline constexpr int kShortThreads = 32 * kDecodeWarps;

struct ShortArguments {
  PagedCall call;
  Divisor parts, tiles;
  bool clustered;
};

template <int kHeadDim>
struct ShortShared {
  alignas(16) float warps[kDecodeWarps][kDecodeRows][kHeadDim + 4];
  alignas(16) float block[kDecodeRows][kHeadDim + 4];
};

/// A team of lanes takes four columns, and each of its lanes reads them from one block.
template <int kHeadDim>
FULMEN_DEVICE void merge_cluster(const ShortArguments& arguments,
                                 const ShortShared<kHeadDim>& shared, const TileRows& rows,
                                 int kv_head, int part) {
  const int thread = part * kShortThreads + static_cast<int>(threadIdx.x);
  const int source = thread % arguments.parts;
  arguments.parts > 1 ? sync_cluster() : __syncthreads();
  for (int first = 0; first < rows.count * (kHeadDim / 4); first += kShortThreads) {
    const int row = (first + thread / arguments.parts) / (kHeadDim / 4);
    const int column = (first + thread / arguments.parts) % (kHeadDim / 4) * 4;
    const bool exists = row < rows.count;
    const float* result = shared.block[exists ? row : 0];
    const uint4 sums = load_from_block(result + column, source, exists);
    const uint4 probs = load_from_block(result + kHeadDim, source, exists);
    const RowPart own{{__uint_as_float(sums.x), __uint_as_float(sums.y), __uint_as_float(sums.z),
                       __uint_as_float(sums.w)},
                      {__uint_as_float(probs.x), __uint_as_float(probs.y)}};
    const RowPart all = own.over_lanes(arguments.parts, arguments.call.score_scale(kv_head));
    if (exists && source == 0) arguments.call.finish(rows, row, kv_head, column, all);
  }
  if (arguments.parts > 1) meet_cluster();
}

template <typename T, int kHeadDim, bool kFp8>
__global__ void __launch_bounds__(kShortThreads, kDecodeBlocks)
    short_decode_kernel(const __grid_constant__ ShortArguments arguments) {
  const PagedCall& call = arguments.call;
  const PagedPlan& plan = call.plan;
  auto& shared = dynamic_shared<ShortShared<kHeadDim>>();
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = uniform(thread / 32);
  const int part = static_cast<int>(blockIdx.x) % arguments.parts;
  const int tile = static_cast<int>(blockIdx.x) / arguments.parts / plan.kv_heads;
  const int sequence = tile / arguments.tiles;
  const int kv_head = static_cast<int>(blockIdx.x) / arguments.parts % plan.kv_heads;

  if (sequence < plan.problem.batch && tile % arguments.tiles == 0) {
    const Range keys = guess_keys(plan, sequence);
    const Range blocks = plan.share_of(plan.blocks_of(keys), part, arguments.parts);
    const int first = blocks.begin << plan.key_shift;
    prefetch_keys(call, sequence, kv_head, keys,
                  {first + thread, min(first + call.early_keys, blocks.end << plan.key_shift)},
                  kShortThreads);
  }
  pdl_wait();
  // Any sooner, and several kernels' prefetches would crowd each other out of L2.
  pdl_trigger();

  WorkItem item = plan.part_of(sequence, kv_head, part, arguments.parts);
  item.rows = short_tile(item.rows, tile % arguments.tiles);
  if (item.rows.count == 0) return;
  DecodeWarp<T, kHeadDim, kFp8> own(call, item);
  own.run(item, warp);
  own.write(shared.warps[warp]);
  __syncthreads();

  const ScoreScale scale = call.score_scale(kv_head);
  for (int i = thread; i < item.rows.count * (kHeadDim / 4); i += kShortThreads) {
    const int row = i / (kHeadDim / 4);
    const int column = i % (kHeadDim / 4) * 4;
    float* target = arguments.clustered
                        ? shared.block[row]
                        : call.partials.at(tile * arguments.parts + part, kv_head, row);
    merge_warps(shared.warps, row, column, scale).write(target, column, kHeadDim);
  }
  if (arguments.clustered) merge_cluster(arguments, shared, item.rows, kv_head, part);
}

template <typename T, int kHeadDim, bool kFp8>
void launch_short(PagedCall call, ShortSplit cut, const Launch& launch) {
  const int blocks = sequence_count(call.plan.problem) * call.plan.kv_heads * cut.parts;
  call.start_early(24 << 20, blocks);  // About half of an H100's L2.
  launch_kernel<short_decode_kernel<T, kHeadDim, kFp8>>(
      ShortArguments{call, Divisor(cut.parts), Divisor(cut.tiles), cut.clustered},
      {blocks * cut.tiles, kShortThreads, sizeof(ShortShared<kHeadDim>),
       cut.clustered ? cut.parts : 1},
      launch, "paged_attention");
  if (!cut.clustered) merge_parts(call, cut, launch);
}

}  // namespace fulmen::kernels::cuda

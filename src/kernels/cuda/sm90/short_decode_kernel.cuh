// Decode steps over so little cache that the schedule and the merging kernel would take as long as
// the reading.
//
// Algorithm. A cluster takes one key/value head of one sequence, and each of its blocks an equal
// part of the keys. Warps work as in the decode kernel (decode_warp.cuh). Each block folds its
// warps' results, and then finishes a share of the rows' columns from those of all the blocks.
//
// Shared memory. The warps' results, and the block's.
//
// Barriers. The block's, when the warps have written. Two of the cluster's enclose the last fold.
#pragma once

#include "kernels/cuda/sm90/decode_warp.cuh"
#include "kernels/cuda/sm90/launch.cuh"
#include "kernels/cuda/sm90/paged_prefetch.cuh"

namespace fulmen::kernels::sm90 {

struct ShortArguments {
  PagedCall call;
  Divisor blocks;  ///< In a cluster: a power of two.
  Divisor parts;
  int groups, trigger;
};

template <int kHeadDim>
struct ShortShared {
  alignas(16) float block[kDecodeRows][kHeadDim + 4];
  alignas(16) float warps[2 * kDecodeWarps][kDecodeRows][kHeadDim + 4];
};

/// A team of lanes takes four columns, and each of its lanes reads them from one block.
template <int kHeadDim>
FULMEN_DEVICE void fold_cluster(const ShortArguments& arguments,
                                const ShortShared<kHeadDim>& shared, const cuda::TileRows& rows,
                                int kv_head) {
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const int source = thread % arguments.blocks;
  const int own =
      (static_cast<int>(blockIdx.x) % arguments.blocks * threads + thread) / arguments.blocks;
  const cuda::ScoreScale scale = arguments.call.score_scale(kv_head);
  for (int first = 0; first < rows.count * (kHeadDim / 4); first += threads) {
    const int row = (first + own) / (kHeadDim / 4);
    const int column = (first + own) % (kHeadDim / 4) * 4;
    const bool exists = row < rows.count;
    const float* result = shared.block[exists ? row : 0];
    const uint4 sums = load_from_block(result + column, source, exists);
    const uint4 weights = load_from_block(result + kHeadDim, source, exists);

    const auto over_team = [&](float x, const auto& combine) {
      for (int distance = 1; distance < arguments.blocks; distance *= 2) {
        x = combine(x, __shfl_xor_sync(cuda::kWholeWarp, x, distance));
      }
      return x;
    };
    const float reference = __uint_as_float(weights.x);
    const float top = over_team(reference, [](float a, float b) { return fmaxf(a, b); });
    const float factor = scale.factor(reference, top);
    float terms[] = {__uint_as_float(sums.x) * factor, __uint_as_float(sums.y) * factor,
                     __uint_as_float(sums.z) * factor, __uint_as_float(sums.w) * factor};
    float sum = __uint_as_float(weights.y) * factor;
    for (int distance = 1; distance < arguments.blocks; distance *= 2) {
#pragma unroll
      for (float& term : terms) term += __shfl_xor_sync(cuda::kWholeWarp, term, distance);
      sum += __shfl_xor_sync(cuda::kWholeWarp, sum, distance);
    }
    if (exists && source == 0) arguments.call.finish(rows, row, kv_head, column, terms, {top, sum});
  }
}

/// The registers leave room for the next kernel's blocks beside this one's.
template <typename T, int kHeadDim, bool kFp8>
__global__ void __launch_bounds__(256, 1)
    short_decode_kernel(const __grid_constant__ ShortArguments arguments) {
  const PagedCall& call = arguments.call;
  const cuda::PagedPlan& plan = call.plan;
  auto& shared = dynamic_shared<ShortShared<kHeadDim>>();
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));
  const int part = static_cast<int>(blockIdx.x) % arguments.blocks * arguments.groups + warp / 4;
  const int cluster = static_cast<int>(blockIdx.x) / arguments.blocks;
  const int sequence = cluster / plan.kv_heads;
  const int kv_head = cluster % plan.kv_heads;

  if (arguments.trigger == 0) cudaTriggerProgrammaticLaunchCompletion();
  if (sequence < plan.problem.batch) {
    const Range keys = guess_keys(plan, sequence);
    const Range blocks = plan.share_of(plan.blocks_of(keys), part, arguments.parts);
    const int first = blocks.begin << plan.key_shift;
    prefetch_keys(call, sequence, kv_head, keys,
                  {first + static_cast<int>(threadIdx.x % 128),
                   lesser(first + call.early_keys, blocks.end << plan.key_shift)},
                  32 * kDecodeWarps);
  }
  cudaGridDependencySynchronize();
  // Any sooner, and several calls' keys would crowd each other out of L2.
  if (arguments.trigger == 1) cudaTriggerProgrammaticLaunchCompletion();

  const cuda::Piece piece = plan.part_of(sequence, kv_head, part, arguments.parts);
  if (piece.rows.count == 0) return;
  DecodeWarp<T, kHeadDim, kFp8> own(call, piece);
  own.run(piece, warp % 4);
  if (arguments.trigger == 2) cudaTriggerProgrammaticLaunchCompletion();
  own.write(shared.warps[warp]);
  __syncthreads();

  const cuda::ScoreScale scale = call.score_scale(kv_head);
  for (int i = static_cast<int>(threadIdx.x); i < piece.rows.count * (kHeadDim / 4);
       i += static_cast<int>(blockDim.x)) {
    const int row = i / (kHeadDim / 4);
    const int column = i % (kHeadDim / 4) * 4;
    const auto [sums, weights] =
        fold_warps(shared.warps, arguments.groups * kDecodeWarps, row, column, scale);
    *reinterpret_cast<float4*>(&shared.block[row][column]) = sums;
    if (column == 0) *reinterpret_cast<cuda::RowWeights*>(&shared.block[row][kHeadDim]) = weights;
  }
  arguments.blocks > 1 ? sync_cluster() : __syncthreads();
  fold_cluster(arguments, shared, piece.rows, kv_head);
  if (arguments.blocks > 1) meet_cluster();
}

template <typename T, int kHeadDim, bool kFp8>
void launch_short(PagedCall call, int cluster, const cuda::Launch& launch) {
  if constexpr (DecodeConfig{kHeadDim, kFp8}.exists()) {
    const int groups = KNOB("K_GROUPS", 1);
    const int blocks = sequence_count(call.plan.problem) * call.plan.kv_heads * cluster;
    call.early_keys = (KNOB("K_EARLY", 16) << 20) / (2 * call.k.row_bytes * blocks * groups);
    launch_kernel<short_decode_kernel<T, kHeadDim, kFp8>>(
        ShortArguments{call, Divisor(cluster), Divisor(cluster * groups), groups,
                       KNOB("K_TRIGGER", 1)},
        {blocks, 32 * kDecodeWarps * groups, (1 + 4 * groups) * kDecodeRows * (kHeadDim + 4) * 4,
         cluster},
        launch, "paged_attention");
  }
}

}  // namespace fulmen::kernels::sm90

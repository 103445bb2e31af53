// Attention over a paged cache when every sequence has only a few rows for each key/value head.
//
// Algorithm. Small blocks work through pieces (paged/split_kv.h). Each of a block's warps takes
// every fourth step of a piece by itself (warp.cuh), and the block then folds their results.
// Loads wait in registers. While one block folds or plans, its neighbours keep memory busy.
//
// Shared memory. The warps' results, the piece, and the scheduler's state.
//
// Barriers. The block's, once when the piece is known and once when the results are written.
#pragma once

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/paged/combine.h"
#include "kernels/cuda/paged/decode/warp.cuh"
#include "kernels/cuda/paged/prefetch.cuh"

namespace fulmen::kernels::cuda {

template <int kHeadDim>
struct DecodeShared {
  alignas(16) float results[kDecodeWarps][kDecodeRows][kHeadDim + 4];
  Piece pieces[2];
  PieceScheduler scheduler;
};

template <int kHeadDim>
FULMEN_DEVICE void close_piece(const PagedCall& call, const DecodeShared<kHeadDim>& shared,
                               const Piece& piece) {
  const ScoreScale scale = call.score_scale(piece.kv_head);
  for (int i = static_cast<int>(threadIdx.x); i < piece.rows.count * (kHeadDim / 4);
       i += 32 * kDecodeWarps) {
    const int row = i / (kHeadDim / 4);
    const int column = i % (kHeadDim / 4) * 4;
    const RowPart part = fold_warps(shared.results, row, column, scale);
    if (piece.slot < 0) {
      call.finish(piece.rows, row, piece.kv_head, column, part);
    } else {
      part.write(call.partials.at(piece.slot, piece.kv_head, row), column, kHeadDim);
    }
  }
}

template <typename T, int kHeadDim, bool kFp8>
__global__ void __launch_bounds__(32 * kDecodeWarps, kDecodeBlocks)
    decode_kernel(const __grid_constant__ PagedCall call) {
  auto& shared = dynamic_shared<DecodeShared<kHeadDim>>();
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  let_next_kernel_start();
  if (warp > 0)
    prefetch_first_keys(call, static_cast<int>(threadIdx.x) - 32, 32 * (kDecodeWarps - 1));
  wait_for_earlier_kernel();
  if (warp == 0) start_scheduler(shared.scheduler, call.plan);

  for (int step = 0;; step ^= 1) {
    Piece& piece = shared.pieces[step];
    if (threadIdx.x == 0) piece = shared.scheduler.next_in_share(call.plan, call.tasks);
    __syncthreads();
    if (piece.blocks.empty()) return;
    DecodeWarp<T, kHeadDim, kFp8> own(call, piece);
    own.run(piece, warp);
    own.write(shared.results[warp]);
    __syncthreads();
    close_piece(call, shared, piece);
  }
}

template <typename T, int kHeadDim, bool kFp8>
void launch_decode(PagedCall call, const Launch& launch) {
  const PagedPlan& plan = call.plan;
  if (plan.may_cut_tiles()) call.start_early(16 << 20, plan.workers);
  launch_kernel<decode_kernel<T, kHeadDim, kFp8>>(
      call, {plan.workers, 32 * kDecodeWarps, sizeof(DecodeShared<kHeadDim>)}, launch,
      "paged_attention");
  if (plan.may_cut_tiles()) merge_partials(call, launch);
}

}  // namespace fulmen::kernels::cuda

// A warpgroup of the dk and dv kernel that computes dq, for heads that leave it the registers.
//
// It takes each step's dS^T from a ring in shared memory, multiplies dQ = dS K over the tile's 128
// keys, and adds that to the fp32 sums in global memory. So the two warpgroups that make dS never
// wait for each other, or for that addition.
#pragma once

#include "kernels/cuda/attention/sm90/backward/dkv_layout.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90 {

template <typename T, BackwardConfig kConfig>
FULMEN_DEVICE void sum_dq(const DkvArguments<has_score_mod(kConfig.scores)>& arguments,
                          DkvShared<T, kConfig>& shared, int warp) {
  constexpr int kHeadDim = kConfig.head_dim;
  static_assert(kConfig.dkv.queries == kGroupRows);
  Cursor keys(shared.k_pipeline);
  Cursor dscores(shared.dscore_pipeline);
  for (typename DkvShared<T, kConfig>::Queue::Reader tiles(shared.queue.pipeline);;
       tiles.release()) {
    const auto& tile = shared.queue.wait(tiles);
    auto steps = tile.steps;
    int left = cuda::uniform(steps.left);
    if (left == 0) break;
    keys.wait_full();
#pragma unroll 1
    for (; left > 0; --left, steps.advance()) {
      const std::int64_t row = arguments.statistics.rows.start(
          steps.head, tile.scratch_block + block_of(steps, kGroupRows));
      Accumulator<kHeadDim> dq;
      dscores.wait_full();
      wgmma_fence(dq);
      multiply(dq, columns_of(shared.dscores[dscores.stage()]), columns_of(shared.k[keys.stage()]),
               Sum::kReplace);
      wgmma_commit();
      wgmma_wait<0>(dq);
      dscores.release();
      float* sums = arguments.dq_sums + (row + 16 * warp) * kHeadDim;
      shared.dq_parts[warp].add(dq, sums);
    }
    keys.release();
  }
  wait_stores_read();
}

}  // namespace fulmen::kernels::sm90

// The warpgroups that hold the result. Each has every second slice of its columns.
#pragma once

#include "kernels/cuda/attention/sm90/d512/layout.cuh"
#include "kernels/cuda/device/sm90/wgmma.cuh"

namespace fulmen::kernels::sm90::d512 {

template <typename T, Config kConfig>
class Adder {
 public:
  /// `warp` counts through all the adders.
  FULMEN_DEVICE Adder(const ArgumentsFor<kConfig>& arguments, Shared<T, kConfig>& shared, int warp)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp),
        factors_(shared.factor_pipeline),
        slices_(shared.added_pipelines[warp / 4]) {}

  FULMEN_DEVICE void run() {
    for (Queue::Reader tiles(shared_.queue.pipeline);; tiles.release()) {
      int steps = cuda::uniform(shared_.queue.wait(tiles).steps.left);
      if (steps == 0) return;
#pragma unroll
      for (auto& sum : sums_) sum.clear();
#pragma unroll 1
      for (;; factors_.release()) {
        add_block();
        if (--steps == 0) break;
      }
      close_tile(shared_.queue.at(tiles));
    }
  }

 private:
  static constexpr bool kForward = kConfig.result == Result::kOut;
  static constexpr int kOwnSlices = kMostSlices / kAdders;

  FULMEN_DEVICE int slice_of(int own) const { return own * kAdders + warp_ / 4; }

  FULMEN_DEVICE void scale_sums(float2 factor) {
#pragma unroll
    for (auto& sum : sums_) sum.scale_rows({factor.x, factor.y});
  }

  /// sums += the scorer's factor times the block.
  FULMEN_DEVICE void add_block() {
    factors_.wait_full();
    if constexpr (kForward) {
      const float2 rescale = shared_.rescales[factors_.stage()].own();
      if (cuda::any_lane(rescale.x != 1.0F || rescale.y != 1.0F)) scale_sums(rescale);
    }
#pragma unroll
    for (int own = 0; own < kOwnSlices; ++own) {
      if (slice_of(own) >= arguments_.added.slices) break;
      slices_.wait_full();
      wgmma_fence(sums_[own]);
      multiply(sums_[own], rows_of(shared_.factors[factors_.stage()]),
               columns_of(shared_.added[warp_ / 4][slices_.stage()]), Sum::kAdd);
      wgmma_commit();
      wgmma_wait<0>(sums_[own]);
      slices_.release_to_cluster(arguments_.side.cluster());
    }
  }

  FULMEN_DEVICE void close_tile(const Tile& tile) {
    if constexpr (kForward) {
      scale_sums(shared_.normalisers[factors_.stage()].own());
    } else {
      const float factor =
          kConfig.result == Result::kDv ? tile.factors.values : tile.factors.scores;
      scale_sums({factor, factor});
    }
    factors_.release();
    cuda::RowPlace place = tile.result_rows(warp_ % 4);
#pragma unroll
    for (int own = 0; own < kOwnSlices; ++own) {
      place.column = slice_of(own) * kSliceColumns;
      cuda::store_rows<T>(sums_[own], arguments_.result, place);
    }
  }

  const ArgumentsFor<kConfig>& arguments_;
  Shared<T, kConfig>& shared_;
  int warp_;

  Cursor<Shared<T, kConfig>::kHandovers> factors_;
  Cursor<kConfig.added_stages> slices_;
  Accumulator<kSliceColumns> sums_[kOwnSlices];
};

}  // namespace fulmen::kernels::sm90::d512
